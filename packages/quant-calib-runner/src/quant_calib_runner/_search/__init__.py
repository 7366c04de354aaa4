"""The torch backend of quant-observers' search, which `calibrate` runs for an `effort`."""
