"""From each kind of model to a float ncnn model."""
