"""`boxps plan`: reads a sample of the input, suggests roles, and forecasts the model's size."""
