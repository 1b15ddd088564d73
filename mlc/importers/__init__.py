"""From PyTorch's graphs to the graph level."""
