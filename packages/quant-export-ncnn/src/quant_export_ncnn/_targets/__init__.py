"""What is right and fast where a model will run: targets, releases and the cost model."""
