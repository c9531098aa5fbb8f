"""What runs inside a rank. It needs only the standard library and Paddle, so any environment can host it."""
