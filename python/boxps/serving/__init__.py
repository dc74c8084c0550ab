"""The reading side of a model: its exports, for whatever answers requests."""

from boxps.serving.table import ServingTable

__all__ = ["ServingTable"]
