"""Scores a saved model without torch and without its author's code."""
