"""The training scripts that we ship for the built-in models and for `--model file.py:function`, one for each mode."""
