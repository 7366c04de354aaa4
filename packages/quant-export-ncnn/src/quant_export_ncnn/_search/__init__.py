"""The ncnn backend of quant-observers' search, and the rotation of bottlenecks."""
