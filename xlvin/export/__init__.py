"""Export a trained policy to ONNX."""
