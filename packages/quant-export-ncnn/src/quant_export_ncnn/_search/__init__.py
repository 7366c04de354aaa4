"""Better integers and scales than one calibration pass gives."""
