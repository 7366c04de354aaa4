"""The float ncnn model, and the proof that it computes what the user's model does."""
