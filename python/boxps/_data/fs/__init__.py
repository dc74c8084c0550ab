"""Local and remote paths, and the files that they stand for."""
