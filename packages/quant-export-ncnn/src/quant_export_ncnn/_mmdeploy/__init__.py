"""A calibration table from OpenMMLab's configs, as mmdeploy makes one."""
