"""Eager mode, where no program exists: one training step is recorded as one."""
