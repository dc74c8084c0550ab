"""What a model is (`spec`), how it steps (`steps`), and how it scores (`predictor`)."""
