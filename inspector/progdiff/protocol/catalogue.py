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
#: Paddle 2.4's wheel does not import without CUDA 10.2's runtime, though it needs no GPU.
INSTALL_PADDLE_2_4 = (
    "conda create -p ./paddle24 -c conda-forge python=3.10 pip cudatoolkit=10.2 && "
    "./paddle24/bin/pip install paddlepaddle-gpu==2.4.2 'numpy<1.24' 'setuptools<80'"
)
USE_SWITCHES = "Vary the script's own arguments in its place, as in --switch tp2='--tensor_parallel_degree 2'"
