"""Comparing programs in four stages: fingerprint, match, classify, fold."""
