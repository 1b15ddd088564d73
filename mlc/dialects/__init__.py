"""The IR: its types, its ops at each level, and its text. Nothing here imports PyTorch."""
