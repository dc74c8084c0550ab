"""Whether the records that a model scores are spelled as those that it has learned from."""
