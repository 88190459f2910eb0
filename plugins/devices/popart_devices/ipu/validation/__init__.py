"""Rebuilds the workloads of published measurements, and compares the predictions with them."""
