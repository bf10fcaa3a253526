"""The callback, and Accelerate's objects, on two real ranks.

One test takes DDP, ZeRO-3 and FSDP through a whole run. The others repeat a case only under
engines for which it runs different code.
"""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.integrations.transformers import distributed
from tests.integrations.transformers.trainers import assert_model_has
from tests.ranks import RankFailed, run_ranks

pytestmark = pytest.mark.slow


def on_two_ranks(function, *args, **kwargs):
    return run_ranks(
        2, function, *args, preload="tests.integrations.transformers.preload", **kwargs
    )


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
def test_train_evaluate_and_resume(engine, tmp_path):
    on_two_ranks(distributed.train_evaluate_and_resume, tmp_path, engine)


def test_tuning_scores_the_examples_of_all_ranks(tmp_path, capsys):
    on_two_ranks(distributed.tune, tmp_path, "zero2")
    printed = capsys.readouterr().out
    assert printed.count("Ship ") == 1


def test_trls_mode_keeps_the_last_step_when_deepspeed_loads_the_best(tmp_path):
    on_two_ranks(distributed.keep_the_last_step_as_trl_does, tmp_path, "zero3")


@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_all_ranks_skip_tuning_together(engine, tmp_path, capsys):
    on_two_ranks(distributed.skip_tuning, tmp_path, engine)
    printed = capsys.readouterr().out
    for why in ("IndexError", "no eval_dataset", "differ in length", "ZeroDivisionError"):
        assert why in printed


def test_a_rank_that_fails_alone_in_a_pass_ends_the_job_and_leaves_the_untuned_average(tmp_path):
    with pytest.raises(RankFailed, match=r"(?s)Rank 1 .*ZeroDivisionError"):
        on_two_ranks(distributed.fail_alone_while_tuning, tmp_path)
    record = json.loads((tmp_path / "bema/scale_bema.json").read_text())
    assert record["weights"] == "power" and "ended while" in record["verdict"]["why_untuned"]


def test_a_second_train_call(tmp_path):
    on_two_ranks(distributed.train_twice, tmp_path, "fsdp")


def test_lora(tmp_path):
    expected, _ = on_two_ranks(distributed.train_an_adapter, tmp_path, "fsdp")
    assert_model_has(peft.AutoPeftModel.from_pretrained(tmp_path / "bema"), expected)


def test_zero3_in_bf16_averages_the_masters(tmp_path):
    expected, _ = on_two_ranks(distributed.train_in_bf16, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "bema")
    assert loaded.dtype == torch.bfloat16
    assert_model_has(loaded, expected, torch.bfloat16)


def test_checkpoints_without_a_shared_folder_are_refused_at_the_start(tmp_path):
    on_two_ranks(distributed.train_without_a_shared_folder, tmp_path)


def test_a_model_that_transformers_shards(tmp_path):
    on_two_ranks(distributed.train_a_model_sharded_at_load, tmp_path)


def test_a_model_that_transformers_makes_tensor_parallel(tmp_path):
    on_two_ranks(distributed.loop_under_transformers_tensor_parallelism, tmp_path)


@pytest.mark.parametrize(
    ("engine", "adapter"), [("zero3", False), ("zero3", True), ("fsdp", False)]
)
def test_dpo_reference_follows_the_average(engine, adapter, tmp_path):
    on_two_ranks(distributed.follow_with_a_reference, tmp_path, engine, adapter)


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_attach_takes_what_accelerate_prepared(engine, tmp_path):
    on_two_ranks(distributed.loop_under_accelerate, tmp_path, engine)
