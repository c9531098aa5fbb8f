"""Plans runs, starts ranks and writes job folders. Only `worker` imports Paddle, and only in its own processes."""
