"""Reading and writing ONNX files, and importing them into the graph IR."""
