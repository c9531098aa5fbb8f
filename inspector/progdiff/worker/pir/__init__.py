"""Paddle 3's semi-automatic parallelism, whose programs are PIR."""
