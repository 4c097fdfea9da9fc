"""A model as ONNX files and one script."""
