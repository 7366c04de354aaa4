"""From a calibrated or trained PyTorch model to a float ncnn model and its scales."""
