"""The other tests pack, as the default does. These cover the other ways of batching."""

import os
import signal

import pytest

from tests.engines.megatron.launch import launch
from tests.ranks import RankFailed
from tests.train.backends.megatron import runs
from tests.train.backends.megatron.test_agreement import (
    CP2,
    OVERLAP,
    PP2,
    SEQUENCE,
    TP2,
    VIRTUAL,
    assert_agrees,
)

pytestmark = pytest.mark.slow


def _watch(argv, kill_at=None):
    """The shapes of each step's micro-batches. Logits come in chunks of a few positions."""
    from scale_bema.train.backends import log_probs
    from scale_bema.train.backends.megatron.backend import MegatronBackend

    log_probs.CPU_LOGITS, steps, step = 2000, [], MegatronBackend.train_step

    def train_step(backend, batch, *more):
        steps.append([tuple(micro.tokens.shape) for micro in batch])
        if len(steps) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(backend, batch, *more)

    MegatronBackend.train_step = train_step
    runs.train(argv)
    return steps


@pytest.mark.parametrize("settings", [PP2, PP2 | VIRTUAL, CP2], ids=["pp2", "pp2-virtual", "cp2"])
def test_unpacked(settings, llama, data, reference, tmp_path):
    steps = launch(2, _watch, runs.flags(llama, data, tmp_path, packing=False, **settings))[0]
    assert {rows for step in steps for rows, _ in step} == {2}
    assert any(len(set(step)) > 1 for step in steps), "each is only as wide as its own rows"
    assert_agrees(tmp_path, reference)


def test_a_killed_run_keeps_its_budget_in_another_layout(data, tmp_path):
    source, run = runs.write_model(tmp_path / "source", tie_word_embeddings=False), tmp_path / "run"
    saving = {"save_every": 1, "async_save": False}
    argv = runs.flags(source, data, run, max_tokens_per_micro_batch=200, **saving | OVERLAP)
    with pytest.raises(RankFailed):
        launch(2, _watch, argv, 3)
    steps = launch(2, _watch, runs.flags(source, data, run, **TP2 | SEQUENCE))[0]
    assert [len(step) for step in steps] == [1, 1]
    assert_agrees(run, runs.plain_torch(source, data))
