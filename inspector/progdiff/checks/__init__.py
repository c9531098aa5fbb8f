"""Looking for faults in a job without running it."""
