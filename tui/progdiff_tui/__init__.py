"""progdiff's terminal UI. It shows what the library found, and analyses nothing itself."""
