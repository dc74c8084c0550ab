"""What a job leaves in its folder: checkpoints, serving exports and figures."""
