"""The parts of `BoxWrapper`."""
