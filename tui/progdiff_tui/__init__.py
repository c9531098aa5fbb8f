"""progdiff's terminal UI. It shows what the library found, and analyses nothing itself."""

import os

# Textual holds a key's answer until the next frame, which at its default rate is up to 17 ms away.
os.environ.setdefault("TEXTUAL_FPS", "500")
