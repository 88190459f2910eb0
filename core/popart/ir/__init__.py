"""The graph IR: ONNX-level nodes in SSA form."""
