"""Running, writing, quantising and measuring ONNX files."""
