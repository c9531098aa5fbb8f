"""Plans runs, starts ranks, judges what they recorded, and writes job folders."""
