"""Scales from ppq, which runs in a process of its own."""
