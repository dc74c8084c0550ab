"""Finds input that can be read, but is probably not what was meant."""
