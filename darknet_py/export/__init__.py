"""Export models to ONNX, and run the exported files."""
