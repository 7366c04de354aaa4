"""The layers to leave float: for accuracy, for speed, or since ncnn miscomputes them."""
