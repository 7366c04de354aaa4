"""The report: its schema, and its forms for people."""
