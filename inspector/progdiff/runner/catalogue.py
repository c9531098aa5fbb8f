"""The built-in models and the modes, as far as planning needs them without Paddle."""

_STATIC_AND_PIR = ("static", "pir", "eager")
#: Each built-in model with the modes that it runs in, the usual one first.
MODELS = {
    "mlp": _STATIC_AND_PIR,
    "bert-tiny": _STATIC_AND_PIR,
    "bert-base": _STATIC_AND_PIR,
    "bert-large": _STATIC_AND_PIR,
    "ernie-tiny": _STATIC_AND_PIR,
    "ernie-base": _STATIC_AND_PIR,
    "gpt-tiny": _STATIC_AND_PIR,
    "gpt-base": _STATIC_AND_PIR,
    "tied-embedding": ("eager",),
}
MODES = ("static", "pir", "eager")
OPTIMIZERS = ("adam", "adamw", "momentum", "sgd")
#: The strategies that each mode but static has.
STRATEGIES_OF_MODE = {
    "pir": ("gradient_merge", "recompute", "amp", "sharding", "tensor_parallel", "pipeline"),
    "eager": ("pipeline", "tensor_fusion", "amp", "recompute"),
}
