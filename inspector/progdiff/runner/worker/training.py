"""The training loop, the same for every mode and device."""

import importlib
import time
from typing import Any

import numpy as np
import paddle

from progdiff.runner.protocol import BACKENDS
from progdiff.runner.worker import exchange
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.trainer import Trainer, part_of

#: Parameters are compared with the one-process run after this many updates, at this many evenly spaced values each.
SAMPLED_UPDATES, SAMPLES_PER_TENSOR = 16, 128


def _trainer(rank: Rank) -> Trainer:
    paddle.set_device("cpu" if rank.task.device == "cpu" else f"gpu:{paddle.distributed.ParallelEnv().device_id}")
    rank.facts["paddle"] = paddle.__version__
    trainer: Trainer = importlib.import_module(f"progdiff.runner.worker.{rank.task.mode}.trainer").create(rank)
    rank.facts |= {
        "batches": trainer.layout.batches,
        "batch_size": trainer.batch_size,
        "merged_steps": trainer.merged_steps,
    }
    rank.report_built()
    return trainer


def _sample(values: Any) -> list[float]:
    flat = values.ravel()
    return [
        float(value) for value in flat[np.linspace(0, flat.size - 1, min(flat.size, SAMPLES_PER_TENSOR)).astype(int)]
    ]


def build(rank: Rank) -> None:
    _trainer(rank)


def train(rank: Rank) -> None:
    task, trainer = rank.task, _trainer(rank)
    trainer.start()
    setting = {
        "device": task.device,
        "backend": BACKENDS[task.device],
        "world_size": task.ranks,
        "paddle": paddle.__version__,
        "mode": task.mode,
    }
    rank.report("ready", workarounds=rank.workarounds, setting=setting)
    index = trainer.layout.batch_of(rank.number)
    paddle.seed(task.seed + 1 + index)  # ranks with different data get different dropout masks
    at_last_sync = None
    for step in range(task.steps):
        batch = trainer.batch(step, index, trainer.batch_size)
        rate = {"learning_rate": float(trainer.schedule())} if trainer.schedule else {}
        trainer.wait_for_device()
        started = time.perf_counter()
        result = trainer.step(batch)
        trainer.wait_for_device()
        seconds = time.perf_counter() - started
        if trainer.schedule:
            trainer.schedule.step()
        observed, (updates, pending) = trainer.observe(), divmod(step + 1, trainer.merged_steps)
        if observed.get("averaged"):
            at_last_sync = trainer.parameters()
        if not pending and updates <= SAMPLED_UPDATES and task.extra.get("sample"):
            observed["samples"] = {
                name: [list(values.shape), _sample(values)] for name, values in trainer.parameters().items()
            }
        rank.report(
            "step",
            step=step + 1,
            loss=result.loss,
            seconds=seconds,
            update=not pending,
            metrics=rate | result.metrics,
            **observed,
        )
    peak = trainer.peak_memory()
    drift = exchange.replica_drift(rank, at_last_sync if trainer.averages_parameters else trainer.parameters())
    rank.report("measured", peak_memory_bytes=peak, drift=drift)
    if task.profile:
        extra_steps = range(task.steps, task.steps + trainer.merged_steps)
        rank.report(
            "profiled",
            op_seconds=trainer.profile([trainer.batch(step, index, trainer.batch_size) for step in extra_steps]),
        )
    exchange.collect_files(rank)


def reference(rank: Rank) -> None:
    """Train the plain model in one process, each update on all the batches that the variant spreads out."""
    task, trainer = rank.task, _trainer(rank)
    batches, merged, samples = task.extra["batches"], task.extra["merged_steps"], task.extra["samples"]
    trainer.start()
    for update in range(task.steps // merged):
        parts = [
            trainer.batch(update * merged + step, index, samples) for step in range(merged) for index in range(batches)
        ]
        for _ in range(merged - 1 if trainer.schedule else 0):
            trainer.schedule.step()
        result = trainer.step({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        if trainer.schedule:
            trainer.schedule.step()
        sampled = {}
        whole = trainer.parameters() if update < SAMPLED_UPDATES else {}
        for key, shape in task.extra["shapes"].items():
            name, _, part = key.partition("#")
            if name in whole:
                sampled[key] = _sample(part_of(whole[name], shape, int(part or 0)))
        rank.report("step", step=(update + 1) * merged, loss=result.loss, samples=sampled)
