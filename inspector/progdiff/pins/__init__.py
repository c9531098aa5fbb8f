"""Holds a job to the ops, values and findings that it had before."""
