"""Core's own passes over the graph IR, and the order of all passes."""
