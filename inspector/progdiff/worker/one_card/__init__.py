"""Records what a job trains from and what it computes, and trains the same script on one card from that record."""
