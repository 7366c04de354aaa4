"""Lowers an ONNX graph to ncnn layers, with a rule for each op."""
