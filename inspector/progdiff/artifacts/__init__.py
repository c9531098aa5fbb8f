"""What real jobs leave behind: logs of losses and of ops, and checkpoints. None of it needs Paddle."""
