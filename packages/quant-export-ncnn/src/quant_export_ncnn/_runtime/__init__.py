"""ncnn and ONNX Runtime, run in a child process because both can crash."""
