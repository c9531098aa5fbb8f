"""Answers whether a job trains what one card would."""
