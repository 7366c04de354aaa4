"""The ncnn model format: one in-memory graph, its reader and its writer."""
