"""The stages of each command, in order."""
