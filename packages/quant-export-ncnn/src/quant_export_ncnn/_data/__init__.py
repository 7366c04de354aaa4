"""From what the user brings to a stream of samples."""
