"""All use of PyTorch's private tracing machinery. Check it against each new release."""
