"""Eager tensors and the calls of ops, which the probes and the pretend GPU share."""
