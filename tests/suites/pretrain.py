"""Pretrains a small random Llama with PaddleNLP's Trainer. All arguments but its sizes are the Trainer's."""

import os
import time
from dataclasses import dataclass

import numpy as np
from paddlenlp.trainer import (
    PdArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_last_checkpoint,
    set_seed,
)
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe

WORDS = 96


@dataclass
class Sizes:
    hidden: int = 32
    layers: int = 2
    seq: int = 12
    spoils: bool = False


size, arguments = PdArgumentParser((Sizes, TrainingArguments)).parse_args_into_dataclasses()
set_seed(arguments.seed)
config = LlamaConfig(
    vocab_size=WORDS,
    hidden_size=size.hidden,
    intermediate_size=2 * size.hidden,
    num_hidden_layers=size.layers,
    num_attention_heads=4,
    max_position_embeddings=size.seq,
    seq_length=size.seq,
    use_cache=False,
)
for name in ("tensor_parallel_degree", "tensor_parallel_rank", "pipeline_parallel_degree", "recompute"):
    setattr(config, name, getattr(arguments, name))
kind = LlamaForCausalLMPipe if arguments.pipeline_parallel_degree > 1 else LlamaForCausalLM
model = kind.from_config(config, dtype="bfloat16" if arguments.bf16 else "float32")
texts = np.random.default_rng(0).integers(3, WORDS, (256, size.seq + 1))
samples = [{"input_ids": text[:-1], "labels": text[1:]} for text in texts]


class Clock(TrainerCallback):
    """For the `sizes` benchmark."""

    def on_step_end(self, *given, **named):
        print("step ended at", time.perf_counter())


class Spoil(TrainerCallback):
    """As a merge would that takes the ranks' parts of one weight in the wrong order."""

    def on_train_begin(self, given, state, *rest, **named):
        weight = model.llama.layers[1].mlp.up_proj.weight
        weight.set_value(weight.roll(size.hidden, 1))


last = get_last_checkpoint(arguments.output_dir) if os.path.isdir(arguments.output_dir) else None
callbacks = [Clock(), *[Spoil()] * size.spoils]
Trainer(model=model, args=arguments, train_dataset=samples, callbacks=callbacks).train(resume_from_checkpoint=last)
