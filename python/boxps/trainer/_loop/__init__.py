"""The loop: a sweep over the batches of one pass, and the passes over a dataset's files."""
