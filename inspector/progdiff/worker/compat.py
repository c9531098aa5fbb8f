"""The parts of Paddle that moved between the releases that the worker runs on."""

import importlib
from typing import Any

import paddle

IS_PADDLE_3 = not paddle.__version__.startswith(("1.", "2."))
IS_PADDLE_2_4 = paddle.__version__.startswith("2.4.")
base: Any = importlib.import_module("paddle.fluid" if IS_PADDLE_2_4 else "paddle.base")
core: Any = base.core
framework_pb2: Any = importlib.import_module(f"{base.__name__}.proto.framework_pb2")
Tensor: Any = getattr(core, "LoDTensor", None) or core.DenseTensor
