"""Where the first plan comes from: calibration, Q/DQ nodes, a table or ppq."""
