"""Takes the Q/DQ nodes out of an ONNX model, and keeps their scales."""
