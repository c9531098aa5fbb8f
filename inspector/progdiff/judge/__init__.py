"""Turns recordings into measurements and a verdict. It starts no process, reads no clock and needs no Paddle.

Where it needs a start that was not made, it raises `Needed`. The runner makes that start, and asks again.
"""
