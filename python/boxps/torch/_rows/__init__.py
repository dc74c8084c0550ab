"""The rows behind the modules of `boxps.nn`, and their way through autograd to a step."""
