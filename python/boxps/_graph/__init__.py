"""A network's graph: how a commit stores it, and how it is run."""
