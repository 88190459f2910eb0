"""What plugins define: ops, patterns, transforms, optimizers and devices."""
