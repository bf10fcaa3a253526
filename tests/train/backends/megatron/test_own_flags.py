"""The trainer sends Megatron's own flags on to the entry that takes them."""

import argparse
from importlib.metadata import version

import pytest

from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from tests.engines.megatron.launch import launch

POINTER = "launch/pretrain_gpt.py"


@pytest.mark.parametrize(
    "flags",
    [
        "--num-layers 2",
        "--lr 1e-4 --data-path 0.3 a 0.7 b",
        "--tensor-model-parallel-size 2 --sequence-parallel --seq-length=8",
        "--lr-decay-style WSD --bema --train-iters 5",
        "--swiglu",
    ],
)
def test_the_error_points_to_pretrain_gpt(flags):
    with pytest.raises(InputError, match=POINTER) as error:
        parse_config(flags.split())
    assert "Did you mean" not in str(error.value)


def test_a_slip_in_a_flag_of_the_trainer_is_corrected():
    with pytest.raises(InputError, match="Did you mean micro_batch_size"):
        parse_config(["--micro-batch-sise", "2"])
    with pytest.raises(InputError, match=r"Did you mean data\.max_length\?$"):
        parse_config(["--data.max_len", "2"])


def _megatron_flags():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    return [
        [flag] if action.nargs == 0 else [flag, "1"]
        for action in parser._actions
        for flag in action.option_strings
    ]


@pytest.mark.slow
@pytest.mark.skipif(version("megatron-core") < "0.21", reason="needs megatron-core 0.21")
def test_no_flag_of_megatrons_hides_the_pointer():
    [flags] = launch(1, _megatron_flags)
    assert len(flags) > 500
    for flag in flags:
        with pytest.raises(InputError, match=POINTER):
            parse_config([*flag, "--num-layers", "2"])
