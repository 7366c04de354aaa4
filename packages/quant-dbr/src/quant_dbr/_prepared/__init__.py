"""The prepared model, which observes and simulates in float."""
