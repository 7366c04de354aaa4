"""From an ONNX file to a float ncnn graph."""
