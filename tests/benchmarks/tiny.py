"""Runs a benchmark's `main` on forked ranks, with its models and its lengths made tiny."""

import multiprocessing
import os
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.checkpoints import simulation
from benchmarks.hook import models

LAUNCHERS_VARIABLES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE LOCAL_SIZE MASTER_PORT"


def main(name, arguments, inputs, alone):
    if alone:  # as if started from a shell: many benchmarks start ranks of their own
        dist.destroy_process_group()
        for variable in LAUNCHERS_VARIABLES.split():
            del os.environ[variable]
    _shrink_models()
    benchmark = import_module(f"benchmarks.{name}")
    if shrink := _SHRINKERS.get(name):
        shrink(benchmark, inputs)
    sys.argv = [name, *map(str, arguments)]
    assert not benchmark.main()


def _llama(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=512, **sizes))


def _shrink_models():
    """Before the benchmark imports these names."""
    models.MODELS.update({name: [(64, 64)] * 8 for name in models.MODELS})
    models.llama = _llama
    full_size = simulation.llama_70b
    simulation.llama_70b = lambda layers: {
        key: tuple(length // 128 // 8 * 8 for length in shape)
        for key, shape in full_size(layers).items()
    }


def _hook(benchmark, inputs):
    from benchmarks.hook import on_cpu

    on_cpu.GROWTH = {"2 → 20 tensors": ([(8, 8)] * 2, [(8, 8)] * 20)}


def _average(benchmark, inputs):
    benchmark.ROWS = benchmark.COLUMNS = 64


def _snapshot(benchmark, inputs):
    benchmark.count_misses.__defaults__ = (10,)


def _step_preparation(benchmark, inputs):
    benchmark.MODEL, benchmark.STEPS = str(inputs / "model"), 2


def _trainer_speed(benchmark, inputs):
    benchmark.CASES = dict.fromkeys(benchmark.CASES, (str(inputs / "model"), 2))
    fork = multiprocessing.get_context("fork")  # which spares each side its imports
    benchmark.multiprocessing = SimpleNamespace(get_context=lambda method: fork)


def _working_weights(benchmark, inputs):
    benchmark.PRETRAINING_STEPS, benchmark.HELD_OUT = 2, 16


def _tasks(benchmark, inputs):
    from benchmarks.study import data, tasks

    task = tasks.Task

    def short_task(*fields, **more):
        full = task(*fields, **more)
        examples = {"train": full.train[:64], "held_out": full.held_out[:32]}
        return replace(full, steps=8, rates=full.rates[:1], **examples)

    tasks.Task = short_task
    data.docstrings = lambda: [" ".join(map(str, range(20_000)))]


_SHRINKERS = {
    "hook.__main__": _hook,
    "average": _average,
    "snapshot": _snapshot,
    "step_preparation": _step_preparation,
    "trainer_speed": _trainer_speed,
    "working_weights": _working_weights,
    "study.__main__": _tasks,
    "windows": _tasks,
}
