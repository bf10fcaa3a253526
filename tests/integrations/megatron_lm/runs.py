"""Launches of `pretrain_gpt` on `.bin`/`.idx` data, and readers of what Megatron itself stores."""

import json
import os
import re
import runpy
import shlex
import signal
import sys
import warnings
from importlib.metadata import version

import numpy as np
import psutil
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, load

from tests import oracle
from tests.contract.suite import assert_close, exported
from tests.engines.megatron.launch import launch

needs_entry = pytest.mark.skipif(version("megatron-core") < "0.21", reason="needs Megatron 0.21")

VOCAB, STEPS = 32, 8
FLAGS = f"""
    --num-layers 2 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 4 --swiglu
    --group-query-attention --num-query-groups 2 --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --seq-length 8 --max-position-embeddings 8
    --tokenizer-type NullTokenizer --vocab-size {VOCAB} --make-vocab-size-divisible-by 8
    --num-workers 0 --micro-batch-size 2 --global-batch-size 4
    --train-iters {STEPS} --lr 0.02 --lr-warmup-iters 2 --adam-eps 1e-4 --min-lr 0.004
    --lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-iters 4
    --eval-interval 4 --eval-iters 2 --log-interval 1 --save-interval 1
"""
EXPERTS = """
    --num-experts 4 --moe-router-topk 2 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01 --moe-aux-loss-coeff 0.01
    --moe-token-dispatcher-type alltoall --expert-model-parallel-size 2
"""
TP_PP = """
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel
    --use-distributed-optimizer
"""
_WEIGHTS = ("embedding.", "decoder.", "output_layer.", "model.")  # the last is Megatron-FSDP's
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
# Megatron saves no checkpoint before its first step, so θ₀ is taken after it.
SETTINGS = {"update_freq": 2, "lag": 3, "update_after": 1}
BEMA = "--bema --no-bema-snapshot --bema-update-freq 2 --bema-lag 3 --bema-update-after 1"


def write_corpora(folder):
    """Two corpora that count in different strides, with noise. Returns the flag of their blend."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random = np.random.default_rng(0)
    for stride in (1, 3):
        builder = IndexedDatasetBuilder(f"{folder}/by{stride}.bin", np.uint16)
        for length in random.integers(5, 40, 100):
            tokens = random.integers(VOCAB) + stride * np.arange(length)
            tokens = [*(tokens + (random.random(length) < 0.1)) % (VOCAB - 1), VOCAB - 1]
            builder.add_document(torch.tensor(tokens), [len(tokens)])
        builder.finalize(f"{folder}/by{stride}.idx")
    return f"--data-path 0.7 {folder}/by1 0.3 {folder}/by3 --split 80,15,5"


def argv(folder, flags):
    return [*FLAGS.split(), "--save", str(folder), "--load", str(folder), *shlex.split(flags)]


def entry(folder, flags, kill_at=None):
    """One rank's program. With `kill_at`, it gets SIGKILL as that step ends."""
    from megatron.training import global_vars, training

    step = training.train_step

    def step_and_die(*args, iteration, **kwargs):
        result = step(*args, iteration=iteration, **kwargs)
        if iteration + 1 == kill_at:
            if writer := global_vars.get_tensorboard_writer():
                writer.flush()  # as its thread has long done after a step of real length
            _end_workers()
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    training.train_step = step_and_die
    sys.argv = ["pretrain_gpt.py", *argv(folder, flags)]
    try:
        runpy.run_module("scale_bema.pretrain_gpt", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    finally:
        if writer := global_vars.get_tensorboard_writer():
            writer.flush()  # a test's rank exits too quickly for the writer's thread
        _end_workers()


def _end_workers():
    """Those of an asynchronous save. A test's rank runs no exit handlers, which would end them."""
    for worker in psutil.Process().children(recursive=True):
        worker.kill()


def pretrain(folder, flags, ranks=2, **options):
    launch(ranks, entry, folder, flags, **options)


def weights(root, iteration=None):
    """The model in a Megatron checkpoint, as whole arrays that torch's own reader assembles."""
    iteration = iteration or int((root / "latest_checkpointed_iteration.txt").read_text())
    reader = FileSystemReader(root / f"iter_{iteration:07d}")
    tensors = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        for name, stored in reader.read_metadata().state_dict_metadata.items()
        if hasattr(stored, "size") and name.startswith(_WEIGHTS)
    }
    with warnings.catch_warnings(action="ignore"):  # that this is a single process
        load(tensors, storage_reader=reader, no_dist=True)
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def record(export):
    return json.loads((export / "scale_bema.json").read_text())


def expected(folder, gamma=17):
    """What `bema/` says it holds, by the oracle, from Megatron's checkpoint of each step."""
    stated = record(folder / "bema")
    trajectory = [weights(folder, max(step, 1)) for step in range(stated["step"] + 1)]
    if stated["weights"] == "mix":
        return oracle.mix(trajectory, stated["mix"], gamma=gamma, **SETTINGS)
    which = {"standard": "bema"}.get(stated["weights"], stated["weights"])
    return oracle.average(trajectory, which, gamma=gamma, **SETTINGS)


def assert_ships(folder, wanted):
    """The run's two model folders hold `wanted`. Their names and shapes differ."""
    checkpoint = weights(folder / "megatron/bema")
    assert_close(checkpoint, wanted)
    export = [tensor.float().numpy() for tensor in exported(folder / "bema").values()]
    values = (np.concatenate([t.ravel() for t in each]) for each in (export, checkpoint.values()))
    np.testing.assert_array_equal(*map(np.sort, values))


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curves(folder):
    """The rows without what depends on the clock or on the launch."""
    kept = ("step", "train/", "eval/", "bema/alpha", "bema/beta")
    return [{tag: v for tag, v in row.items() if tag.startswith(kept)} for row in rows(folder)]


def megatrons_numbers(log):
    """What it prints of each step, validation and test, without the times."""
    steps = re.findall(r"\| (learning rate: .*)", log)
    return steps, re.findall(r"validation loss at (iteration .*?) \| lm loss value: (\S+)", log)
