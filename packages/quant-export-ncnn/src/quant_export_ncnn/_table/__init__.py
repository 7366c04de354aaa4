"""Calibration tables, in the format of ncnn2table and ncnn2int8."""
