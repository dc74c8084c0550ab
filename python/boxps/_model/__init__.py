"""What a model is, and how it takes a step."""
