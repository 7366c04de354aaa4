"""What a run is given: its options, its data, and the splits of that data."""
