"""A torch model's steps on a GPU that the host does not wait for. `StepQueue` has the idea."""
