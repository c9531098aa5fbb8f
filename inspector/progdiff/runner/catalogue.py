"""The built-in models and the modes, as far as planning needs them without Paddle."""

MODES = ("static", "pir", "eager")
#: Each built-in model with the modes that it runs in, the usual one first.
MODELS = {
    "mlp": MODES,
    "bert-tiny": MODES,
    "bert-base": MODES,
    "bert-large": MODES,
    "ernie-tiny": MODES,
    "ernie-base": MODES,
    "gpt-tiny": MODES,
    "gpt-base": MODES,
    "tied-embedding": ("eager",),
}
OPTIMIZERS = ("adam", "adamw", "momentum", "sgd")
