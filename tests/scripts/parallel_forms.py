"""Trains one model twice, alone and in the parallel form that the arguments name, and writes how far they differ.

An argument is a trait, or a degree such as `mp=2`.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import hybrid_parallel_util, sequence_parallel_utils
from paddle.distributed.sharding import group_sharded_parallel

FORM = {name: value for name, _, value in (argument.partition("=") for argument in sys.argv[1:])}
DEGREES = {name: int(FORM.get(name, 1)) for name in ("dp", "mp", "pp", "sharding")}
WORDS, WIDTH, LENGTH, BATCH, STEPS, BLOCKS = 32, 16, 4, 16, 4, 8 if "virtual" in FORM else 4
parallel = fleet.meta_parallel


def initial(name, shape):
    values = np.random.default_rng(list(name.encode())).normal(0, 0.3, shape).astype("float32")
    return values + name.endswith("norm.weight")


def own_part(whole, parameter):
    for axis, (size, full) in enumerate(zip(parameter.shape, whole.shape)):
        if size != full:
            whole = np.split(whole, full // size, axis)[groups.get_model_parallel_rank()]
    return whole


class Part(nn.Layer):
    """It gives its parameters the values that they have in the whole model."""

    def start(self, prefix, named):
        for name, parameter in self.named_parameters():
            if not parameter.stop_gradient:
                shape = list(parameter.shape)
                if getattr(parameter, "is_distributed", False):
                    shape[0 if name.startswith(("down", "table")) else -1] *= DEGREES["mp"]
                parameter.set_value(own_part(initial(f"{prefix}.{name}", shape), parameter))
                named[f"{prefix}.{name}"] = parameter


class Words(Part):
    def __init__(self, form, named):
        super().__init__()
        self.form = form
        self.table = (parallel.VocabParallelEmbedding if "mp" in form else nn.Embedding)(WORDS, WIDTH)
        self.start("words", named)
        self.shift = self.create_parameter([WIDTH], is_bias=True) if "tied" in FORM else 0  # the stages do not share it

    @property
    def weight(self):
        return self.table.weight

    def forward(self, words):
        hidden = self.table(words) + self.shift
        return sequence_parallel_utils.ScatterOp.apply(hidden) if "sequence" in self.form else hidden

    def decode(self, hidden):
        return paddle.matmul(hidden, self.weight, transpose_y=True)


class Block(Part):
    def __init__(self, form, named, index):
        super().__init__()
        self.form = form
        self.norm = nn.LayerNorm(WIDTH)
        if "batch_norm" in FORM:
            self.norm = (nn.SyncBatchNorm if form else nn.BatchNorm1D)(WIDTH, data_format="NLC")
        column, row, gathers = parallel.ColumnParallelLinear, parallel.RowParallelLinear, "gather" in form
        if "sequence" in form:
            column = sequence_parallel_utils.ColumnSequenceParallelLinear
            row = sequence_parallel_utils.RowSequenceParallelLinear
        self.up = column(WIDTH, 32, has_bias=True, gather_output=gathers) if "mp" in form else nn.Linear(WIDTH, 32)
        is_split = "mp" in form and not gathers
        self.down = row(32, WIDTH, has_bias=True, input_is_parallel=True) if is_split else nn.Linear(32, WIDTH)
        self.start(f"block{index}", named)
        for parameter in self.norm.parameters() if "sequence" in form else ():
            sequence_parallel_utils.mark_as_sequence_parallel_parameter(parameter)

    def inner(self, hidden):
        return hidden + self.down(paddle.tanh(self.up(self.norm(hidden))))

    def forward(self, hidden):
        if "recompute" in self.form and "pp" not in self.form:
            return fleet.utils.recompute(self.inner, hidden, use_reentrant=self.form["recompute"] == "reentrant")
        return self.inner(hidden)


class Head(Part):
    def __init__(self, form, named):
        super().__init__()
        self.form = form
        self.out = nn.Linear(WIDTH, WORDS)
        if "split_loss" in form:
            self.out = parallel.ColumnParallelLinear(WIDTH, WORDS, has_bias=True, gather_output=False)
        if "unused" in FORM:
            self.spare = nn.Linear(2, 2)
        self.start("head", named)

    def forward(self, hidden):
        return self.out(sequence_parallel_utils.GatherOp.apply(hidden) if "sequence" in self.form else hidden)


def loss_in(form):
    if "split_loss" in form:
        return lambda logits, labels: parallel.ParallelCrossEntropy()(logits, labels.unsqueeze(-1)).mean()
    return lambda logits, labels: (
        nn.functional.cross_entropy(logits, labels, reduction="none").reshape(labels.shape)
        * (labels >= 0).astype("float32")
    ).mean()


def optimizer_for(model):
    clip = nn.ClipGradByGlobalNorm(0.5) if "clip" in FORM else None
    if "adam" in FORM:
        return paddle.optimizer.AdamW(1e-2, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)
    return paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)


def batch(step, share=0, shares=1):
    both = np.random.default_rng(step).integers(WORDS, size=(2, BATCH, LENGTH))
    return [paddle.to_tensor(values) for values in np.split(both, shares, 1)[share]]


def whole_model(form, named):
    words = Words(form, named)
    blocks = [Block(form, named, index) for index in range(BLOCKS)]
    model = nn.Sequential(words, *blocks, *([] if "tied" in FORM else [Head(form, named)]))
    if "tied" in FORM:
        model.register_forward_post_hook(lambda layer, inputs, hidden: words.decode(hidden))
    return model


def pipeline(named):
    def tied(**options):
        return parallel.SharedLayerDesc("words", Words, form=FORM, named=named, **options)

    ends = [parallel.LayerDesc(kind, FORM, named) for kind in (Words, Head)]
    first, last = (tied(), tied(forward_func=Words.decode)) if "tied" in FORM else ends
    options = {"num_virtual_pipeline_stages": 2} if "virtual" in FORM else {}
    if "recompute" in FORM:
        context = {"mp_group": groups.get_model_parallel_group(), "offload": "offload" in FORM, "partition": False}
        options |= {"recompute_interval": 1, "recompute_ctx": context}
    blocks = [parallel.LayerDesc(Block, FORM, named, index) for index in range(BLOCKS)]
    return parallel.PipelineLayer(
        [first, *blocks, last], topology=groups.topology(), loss_fn=loss_in(FORM), seg_method="layer:Block", **options
    )


def train_alone():
    named = {}
    model = whole_model({}, named)
    optimizer = optimizer_for(model)
    for step in range(STEPS):
        words, labels = batch(step)
        loss_in({})(model(words), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
    return {name: parameter.numpy() for name, parameter in named.items()}


def train_in_parallel():
    named = {}
    model = pipeline(named) if "pp" in FORM else whole_model(FORM, named)
    optimizer = optimizer_for(model)
    if "sequence" in FORM:
        sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(model, 4 if "pp" in FORM else 1, False)
    if "level" in FORM:
        model, optimizer, _ = group_sharded_parallel(model, optimizer, FORM["level"], segment_size=256)
    else:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    share = groups.get_data_parallel_rank() * DEGREES["sharding"] + groups.get_sharding_parallel_rank()
    for step in range(STEPS):
        words, labels = batch(step, share, SHARES)
        if "pp" in FORM:
            model.train_batch([words, labels], optimizer)
            continue
        if "accumulate" in FORM:
            (early, words), (early_labels, labels) = words.chunk(2), labels.chunk(2)
            with model.no_sync() if isinstance(model, paddle.DataParallel) else nullcontext():
                (loss_in(FORM)(model(early), early_labels) / 2).backward()
            (loss_in(FORM)(model(words), labels) / 2).backward()
        elif "by_hand" in FORM:
            with model.no_sync():
                loss_in(FORM)(model(words), labels).backward()
            hybrid_parallel_util.fused_allreduce_gradients(list(model.parameters()), None)
        else:
            loss_in(FORM)(model(words), labels).backward()
        optimizer.step()
        if "split_param" in FORM:  # after clear_grad, Paddle puts the next gradient outside the buffer that it reduces
            for parameter in model.parameters():
                parameter.grad.zero_()
        else:
            optimizer.clear_grad()
    if FORM.get("level") == "p_g_os":
        model.get_all_parameters()
    return named


SHARES = DEGREES["dp"] * DEGREES["sharding"]
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {f"{name}_degree": degree for name, degree in DEGREES.items()}
strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": BATCH // SHARES // 4}
strategy.pipeline_configs = {"enable_partial_send_recv": "sequence" not in FORM}
strategy.find_unused_parameters = "unused" in FORM
for option in {"tensor_fusion", "split_param"} & FORM.keys():
    setattr(strategy.hybrid_configs["sharding_configs"], option, True)
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
expected, found = train_alone(), train_in_parallel()
differences = [np.abs(own_part(expected[name], own) - own.numpy()).max() for name, own in found.items()]
moves = [np.abs(values - initial(name, values.shape)).max() for name, values in expected.items()]
Path(f"difference.{dist.get_rank()}").write_text(f"{max(differences)} {max(moves)}")
