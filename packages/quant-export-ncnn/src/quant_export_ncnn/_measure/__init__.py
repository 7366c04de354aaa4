"""Measurements in real ncnn: of the outputs, of each layer, and of its kernels."""
