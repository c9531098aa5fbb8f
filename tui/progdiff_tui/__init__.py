"""progdiff's terminal UI. It shows what the library found, and analyses nothing itself."""

import os

# Textual holds a key's answer until the next frame, which at its default rate is up to 17 ms away.
os.environ.setdefault("TEXTUAL_FPS", "500")
# A lone escape byte counts as Esc after this many milliseconds. At Textual's default, Esc takes 200 ms.
os.environ.setdefault("ESCDELAY", "25")
