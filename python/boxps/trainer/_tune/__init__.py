"""`--tune`: chooses a job's epochs and settings on validation data."""
