"""The state behind the public classes, with a plain interface for the rest of the package."""
