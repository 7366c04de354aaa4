"""The `quant-ncnn` command."""
