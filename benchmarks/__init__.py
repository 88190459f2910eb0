"""Training speed beside PyTorch, torch.compile and JAX. Run it with `python -m benchmarks`."""
