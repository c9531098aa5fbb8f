"""The typed facts of one start of a script, and their file in a job folder. They hold no training data."""
