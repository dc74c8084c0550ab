"""The gate: compares each pass of a job with the recent past, before it is saved or served."""
