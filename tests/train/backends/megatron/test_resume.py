"""A run that is stopped and started again ends where an unbroken one does."""

import pytest

from tests.engines.megatron.launch import launch
from tests.train.backends.megatron import runs
from tests.train.backends.megatron.test_agreement import (
    DISTRIBUTED,
    OVERLAP,
    PP2,
    SEQUENCE,
    TP2,
    assert_agrees,
)

pytestmark = pytest.mark.slow

SAME_LAYOUT = {"fp32": TP2 | SEQUENCE, "bf16": OVERLAP, "fp16": PP2}


def _train_from_scale(scale, *commands):
    from scale_bema.train.backends.megatron import backend

    backend.INITIAL_LOSS_SCALE = scale
    return runs.train(*commands)


@pytest.mark.parametrize("precision", SAME_LAYOUT)
def test_bit_identical_at_the_same_layout(precision, data, tmp_path):
    source = runs.write_model(tmp_path / "source", num_hidden_layers=2, attention_dropout=0.2)
    settings = SAME_LAYOUT[precision] | {"precision": precision, "steps": 7}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    in_parts = runs.flags(source, data, broken, exit_after_steps=4, **settings)
    # Under fp16 the first steps overflow, so the scale that is saved is not the one to start with.
    scale = 2.0**19
    [[_, stopped], _] = launch(
        2, _train_from_scale, scale, runs.flags(source, data, whole, **settings), in_parts
    )
    assert stopped is None
    launch(2, _train_from_scale, scale, in_parts)

    assert set(runs.differences(runs.outcome(broken), runs.outcome(whole)).values()) == {0}
    skipped = len(runs.logged(whole, "train/skipped"))
    assert 2 <= skipped <= 4 if precision == "fp16" else not skipped


def test_in_another_layout(llama, data, reference, tmp_path):
    first = runs.flags(llama, data, tmp_path, exit_after_steps=3, **TP2 | DISTRIBUTED)
    assert launch(4, runs.train, first)[0] == [None]
    launch(4, runs.train, runs.flags(llama, data, tmp_path, **PP2 | DISTRIBUTED))
    assert_agrees(tmp_path, reference)


def _save_as_a_fused_adam_does(argv):
    from scale_bema.train.backends.megatron.backend import MegatronBackend

    states = MegatronBackend.optimizer_states
    MegatronBackend.optimizer_states = lambda backend: [
        {name: state[name] for name in ("exp_avg", "exp_avg_sq")} for state in states(backend)
    ]
    runs.train(argv)


def test_from_an_adam_that_keeps_no_count_for_each_tensor(llama, data, reference, tmp_path):
    launch(1, _save_as_a_fused_adam_does, runs.flags(llama, data, tmp_path, exit_after_steps=2))
    launch(1, runs.train, runs.flags(llama, data, tmp_path))
    assert_agrees(tmp_path, reference)
