"""Bytes to programs: one file per format, and finding programs in logs and folders."""
