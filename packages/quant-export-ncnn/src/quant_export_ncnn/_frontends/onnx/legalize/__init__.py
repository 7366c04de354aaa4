"""Our own conversion of ONNX: general rules that bring each op into forms that ncnn has."""
