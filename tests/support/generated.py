"""Random small jobs, each with the program that one process would run in its place.

A job has replicas, splits or both. Its layers are whole, split, or split along the sequence, and its gradients are
reduced in one of the usual ways, sharded, or accumulated. A constant on the loss is never one over a number of ranks or
of passes, since no dump can say whose that is.
"""

import numpy as np

from tests.support.tiny import job, program

TOKENS, WIDTH, INNER, WORDS, MERGED = 6, 4, 8, 10, 2
DATA, SPLIT = 0, 1
SOUND_ON_FEATURES = ("tanh", "scale", "heads", "across samples", "norm by sum", "norm by mean", "gate")
WRONG_ON_FEATURES = ("softmax", "fused norm", "cumsum", "own sum", "own mean", "undivided mean")
_COUNTER = "O s_step = increment(s_step)\none_left = elementwise_mod(s_step, s_k)\none_cond = equal(one_left, s_zero)"


class Case:
    def __init__(self, random, is_wrong_inside=False, may_clip=True):
        """`is_wrong_inside` puts an op that needs whole features on split ones, if the job has any."""
        self._extra = random.choice([None, None, "decay", "clip" if may_clip else None])
        self.random, self._is_wrong_inside = random, is_wrong_inside
        self.replicas, self.splits = random.choice([(2, 1), (3, 1), (1, 2), (2, 2), (2, 2)])
        self.ranks = range(self.replicas * self.splits)
        grid = np.reshape(self.ranks, (self.replicas, self.splits))
        self.rings = {ring: rows.tolist() for ring, rows in ((DATA, grid.T), (SPLIT, grid)) if rows.shape[1] > 1}
        self.lines, self.serial_lines, self._count = [], [], 0
        #: The parameters' whole shapes, the dimensions of those that are split, and those that meet sliced samples.
        self.shapes, self.split_dims, self._sequence_parameters = {}, {}, []
        self.merges = random.random() < 0.3
        self._backward(self._forward())

    def _name(self, letter="t"):
        self._count += 1
        return f"{letter}{self._count}"

    def _parameter(self, *shape, dim=None):
        name = self._name("w" if shape[1:] else "b")
        self.shapes[name] = shape
        if dim is not None:
            self.split_dims[name] = dim
        return name

    def _line(self, line, serial=None):
        self.lines.append(line)
        self.serial_lines.append(line if serial is None else serial)

    def _op(self, text, serial=None):
        name = self._name()
        self._line(f"{name} = {text}", serial and f"{name} = {serial}")
        return name

    def _exchange(self, op, given, attrs=""):
        return self._op(f"{op}({given}) ring_id={SPLIT} {attrs}", f"scale({given}) scale=1.0")

    def _linear(self, given, rows, columns, dim=None):
        if self.random.random() < 0.3:
            weight = self._parameter(columns, rows, dim=None if dim is None else 1 - dim)
            return self._op(f"matmul_v2({given}, {weight}) trans_y=True")
        return self._op(f"matmul_v2({given}, {self._parameter(rows, columns, dim=dim)})")

    def _bias(self, given, size, dim=None):
        return self._op(f"elementwise_add({given}, {self._parameter(size, dim=dim)})")

    def _norm(self, given, form):
        pooled = self._op(f"reduce_{form.split()[-1]}({self._op(f'square({given})')}) dim=[-1] keep_dim=True")
        if not form.startswith("own"):
            pooled = self._exchange("c_allreduce_sum", pooled)
        if form == "norm by mean":
            pooled = self._op(f"scale({pooled}) scale={1 / self.splits}", f"scale({pooled}) scale=1.0")
        inverse = self._op(f"rsqrt({self._op(f'scale({pooled}) scale=0.9 bias=1.0')})")
        return self._op(f"elementwise_mul({given}, {inverse})")

    def _on_features(self, given, form):
        if form == "heads":
            heads = self._op(f"transpose2({self._op(f'reshape2({given}) shape=[0,-1,2]')}) axis=[1,0,2]")
            scores = self._op(f"matmul_v2({heads}, {self._op(f'tanh({heads})')}) trans_y=True")
            mixed = self._op(f"matmul_v2({self._op(f'softmax({scores}) axis=-1')}, {heads})")
            return self._op(f"reshape2({self._op(f'transpose2({mixed}) axis=[1,0,2]')}) shape=[0,-1]")
        if form == "gate":
            return self._op(f"elementwise_mul({given}, {self._op(f'tanh({given})')})")
        if form.endswith(("sum", "mean")) and form != "cumsum":
            return self._norm(given, form)
        simple = {"tanh": "tanh({})", "scale": "scale({}) scale=0.7", "across samples": "cumsum({}) axis=0"}
        simple |= {
            "softmax": "softmax({}) axis=1",
            "fused norm": "fused_rms_norm_ext({})",
            "cumsum": "cumsum({}) axis=-1",
        }
        return self._op(simple[form].format(given))

    def _split_layers(self, given):
        """From whole samples to each rank's part of a sum."""
        inner = self._bias(self._linear(given, WIDTH, INNER, dim=1), INNER, dim=0)
        forms = self.random.sample(SOUND_ON_FEATURES, self.random.randrange(3))
        if self._is_wrong_inside:
            forms.insert(self.random.randrange(len(forms) + 1), self.random.choice(WRONG_ON_FEATURES))
        for form in forms:
            inner = self._on_features(inner, form)
        return self._linear(self._op(f"tanh({inner})"), INNER, WIDTH, dim=0)

    def _layer(self, hidden, kind):
        if kind == "whole":
            change = self._op(f"tanh({self._bias(self._linear(hidden, WIDTH, WIDTH), WIDTH)})")
        elif kind == "split":
            part = self._split_layers(self._exchange("c_identity", hidden))
            change = self._bias(self._exchange("mp_allreduce_sum", part), WIDTH)
        elif kind == "gathered":
            change = self._exchange("c_concat", self._linear(self._exchange("c_identity", hidden), WIDTH, WIDTH, dim=1))
        elif kind == "scattered":
            part = self._linear(self._exchange("c_split", hidden), WIDTH, WIDTH, dim=0)
            change = self._exchange("mp_allreduce_sum", part)
        else:
            own = self._bias(self._op(f"fused_rms_norm_ext({self._exchange('c_split', hidden, 'axis=0')})"), WIDTH)
            self._sequence_parameters.append(list(self.shapes)[-1])
            part = self._split_layers(self._exchange("c_allgather", own))
            change = self._exchange("c_concat", self._op(f"tanh({self._exchange('c_reducescatter', part)})"), "axis=0")
        return self._op(f"elementwise_add({hidden}, {change})")

    def _forward(self):
        hidden = self._layer("x", "whole")
        if self.splits > 1 and self.random.random() < 0.3:
            table = self._parameter(WORDS, WIDTH, dim=0)
            rows = self._op(
                f"c_embedding(Ids=ids, W={table}) start_index=<start>", f"lookup_table_v2(Ids=ids, W={table})"
            )
            hidden = self._op(f"elementwise_add({hidden}, {self._exchange('mp_allreduce_sum', rows)})")
        kinds = ["whole"] if self.splits == 1 else ["split", "split", "gathered", "scattered", "sequence"]
        for _ in range(self.random.randint(1, 2)):
            hidden = self._layer(hidden, self.random.choice(kinds))
        errors = self._op(f"elementwise_sub({hidden}, y)")
        self._line(f"loss = mean({self._op(f'square({errors})')})")
        if self.random.random() < 0.2:
            self._line("loss_weighted = scale(loss) scale=0.7")
            return "loss_weighted"
        return "loss"

    def _reduce(self, gradient, way, root):
        """The lines that take one gradient to the mean over the replicas. In some ways the seed has the 1/N."""
        ring, share = f"ring_id={DATA}", f"{gradient} = scale({gradient}) scale={1 / self.replicas}"
        summed, half = f"{gradient} = c_allreduce_sum({gradient}) {ring}", f"scale({gradient}) scale=0.5"
        reduced = f"{gradient} = c_reduce_sum({gradient}) {ring} root_id={root}"
        first, second = self._name(), self._name()
        return {
            "seed": [summed],
            "average": [f"{gradient} = c_allreduce_avg({gradient}) {ring}"],
            "before": [share, summed],
            "after": [summed, share],
            "halves": [summed, f"{first} = {half}", f"{second} = {half}", f"{gradient} = sum({first} {second})"],
            "broadcast": [reduced, f"{gradient} = c_broadcast({gradient}) {ring} root={root}"],
            "scatter": [f"{first} = c_reducescatter({gradient}) {ring}", f"{gradient} = c_allgather({first}) {ring}"],
            "sharding": [reduced],
        }[way]

    def _update(self, name, gradient, way, owner, indent):
        for line in self._reduce(gradient, way, owner) if self.replicas > 1 else ():
            self._line(f"{indent}O {line}", "")
        if self.merges:
            self._line(f"{indent}O {gradient} = scale({gradient}) scale={1 / MERGED}")
        if self._extra == "decay":
            self._line(f"{indent}O {gradient} = sum({gradient} decay_{name})")
        elif self._extra == "clip":
            self._line(f"{indent}O {gradient} = clip({gradient}) min=-0.02 max=0.02")
        update = f"{indent}O ParamOut={name} = sgd(Param={name}, Grad={gradient}, LearningRate=s_rate)"
        if way == "sharding" and self.replicas > 1:
            self._line(f"<{owner}>{update}", update)
            self._line(f"{indent}{name} = c_broadcast({name}) ring_id={DATA} root={owner}", "")
        else:
            self._line(update)
        if self.merges:
            self._line(f"{indent}{gradient} = fill_constant() value=0.0")

    def _backward(self, loss):
        ways = ["seed", "average", "before", "after", "halves", "broadcast", "sharding"]
        way = self.random.choice(
            [*ways, "scatter"] if self.replicas == 2 and WORDS not in sum(self.shapes.values(), ()) else ways
        )
        self._line(
            f"backward {loss} {1 if way in ('average', 'before', 'after') else 1 / self.replicas}", f"backward {loss}"
        )
        for name in self._sequence_parameters:
            self._line(f"{name}@GRAD = c_allreduce_sum({name}@GRAD) ring_id={SPLIT}", "")
        for name in self.shapes:
            if self._extra == "decay":
                self._line(f"O decay_{name} = scale({name}) scale=0.1")
            if self.merges:
                self._line(f"O s_{name} = elementwise_add(s_{name}, {name}@GRAD)")
        for line in _COUNTER.splitlines():
            self._line(line)
        for at, name in enumerate(self.shapes):
            if self.merges and (at == 0 or self.random.random() < 0.2):
                self._line("conditional_block(Cond=one_cond)")
            self._update(
                name, f"s_{name}" if self.merges else f"{name}@GRAD", way, at % self.replicas, "    " * self.merges
            )

    def text_of(self, rank):
        replica, place = divmod(rank, self.splits)
        lines = (line.removeprefix(f"<{replica}>") for line in self.lines)
        return "\n".join(line for line in lines if line[0] != "<").replace("<start>", str(place * WORDS // self.splits))

    def shapes_of(self, splits):
        shapes = {
            name: tuple(size // splits if at == self.split_dims.get(name) else size for at, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }
        return shapes | {f"s_{name}": shape for name, shape in shapes.items()} | {"s_zero": (1,)}

    def job(self):
        texts, split = map(self.text_of, self.ranks), {SPLIT: " ".join(self.split_dims)}
        return job(
            *texts, rings=self.rings, split=split, start={"s_k": float(MERGED)}, shapes=self.shapes_of(self.splits)
        )

    def serial(self):
        return program("\n".join(self.serial_lines))
