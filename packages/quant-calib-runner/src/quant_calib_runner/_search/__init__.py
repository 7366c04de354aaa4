"""What `calibrate` does beyond the ranges, given an `effort`."""
