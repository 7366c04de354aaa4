"""The sizes beyond which input is refused before any work is done."""

MODEL_BYTES = 2**31 - 1  # A model is one protobuf message, which cannot be larger.
PHOTO_PIXELS = 178_956_970  # Where Pillow takes a file for a decompression bomb.
SAMPLE_VALUES = 2**25  # Per input. A 4K RGB frame has 25 million.
UNSTREAMED_BYTES = 2**30  # A list file or Fortran-ordered array, which must be read whole.
