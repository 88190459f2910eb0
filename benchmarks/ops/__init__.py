"""Times single ops beside PyTorch."""
