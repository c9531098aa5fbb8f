"""What the runner and its workers both know. A task goes in as JSON; events come out as JSON lines."""
