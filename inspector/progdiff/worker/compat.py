"""What differs between the releases of Paddle that the worker runs on."""

import importlib
from typing import Any

import paddle

IS_PADDLE_3 = not paddle.__version__.startswith(("1.", "2."))
IS_PADDLE_2_4 = paddle.__version__.startswith("2.4.")
#: A build from source is 0.0, and is taken for the newest.
_RELEASE = (3, 99) if paddle.__version__.startswith("0.") else tuple(map(int, paddle.__version__.split(".")[:2]))
HAS_DUALPIPE = _RELEASE >= (3, 1)
#: The stand-ins for a PIR program's collectives are such ops.
HAS_PYTHON_OPS_IN_PIR = _RELEASE >= (3, 3)
#: Otherwise a PipelineLayer with one stage raises.
HAS_ONE_STAGE_PIPELINES = not (3, 0) <= _RELEASE < (3, 2)
#: `rms_norm` is then the plain op, and the one with a residual is `fused_rms_norm_quant`.
HAS_PLAIN_RMS_NORM = _RELEASE >= (3, 3)
#: Otherwise flash attention wants as many key heads as query heads, and no mask beside `causal`.
HAS_FLASH_ATTENTION_2 = IS_PADDLE_3
#: `linear` is a product and then an addition, and AMP casts for each.
LINEAR_IS_TWO_OPS = not IS_PADDLE_3
base: Any = importlib.import_module("paddle.fluid" if IS_PADDLE_2_4 else "paddle.base")
core: Any = base.core
framework_pb2: Any = importlib.import_module(f"{base.__name__}.proto.framework_pb2")
Tensor: Any = getattr(core, "LoDTensor", None) or core.DenseTensor
