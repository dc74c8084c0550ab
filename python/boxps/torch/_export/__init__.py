"""Turns a network into a `StoredGraph`. `docs/reference/stored-graph.md` describes that."""
