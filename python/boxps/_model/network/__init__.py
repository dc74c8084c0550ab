"""What it takes to run any torch class as the model of a trainer or a job."""
