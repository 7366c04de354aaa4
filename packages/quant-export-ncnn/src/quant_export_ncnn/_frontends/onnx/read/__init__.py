"""Reads and checks an ONNX file, and runs it in ONNX Runtime."""
