"""The callback under TRL's own trainers, in one process."""

import peft
import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.errors import InputError
from tests.integrations.transformers.preference import PAIRS, SYNC, check_reference_follows, dpo
from tests.integrations.transformers.test_peft import lora
from tests.integrations.transformers.trainers import (
    Recorder,
    arguments,
    assert_tuned,
    assert_untuned,
    callback,
    split,
    tiny_model,
    trainer,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:BEMA has made no update")]


def test_sft_keeps_its_own_metrics_apart(tmp_path):
    import trl

    texts = Dataset.from_list([{"text": f"{n} and {n + 1}"} for n in range(16)])
    record, ours = Recorder(), callback()
    sft = trl.SFTTrainer(
        tiny_model(),
        arguments(tmp_path, trl.SFTConfig, learning_rate=0.05),
        train_dataset=texts,
        eval_dataset=texts,
        processing_class=embedded_tokenizer(),
        callbacks=[ours, record],
    )
    sft.train()
    assert_tuned(tmp_path, record)
    assert not any(sft._metrics["eval"].values())
    assert AutoTokenizer.from_pretrained(tmp_path / "bema").eos_token == "<|endoftext|>"

    both, live = sft.evaluate(), trl.SFTTrainer.evaluate(sft)
    with ours.bema.swapped():
        averaged = trl.SFTTrainer.evaluate(sft)
    for name in ("loss", "entropy"):
        assert both[f"eval_{name}"] == live[f"eval_{name}"] != averaged[f"eval_{name}"]
        assert both[f"eval_bema_{name}"] == averaged[f"eval_{name}"]


@pytest.mark.parametrize("precomputed", [False, True])
def test_dpo_is_tuned_by_one_of_its_own_metrics(precomputed, tmp_path):
    record = Recorder()
    settings = {"precompute_ref_log_probs": precomputed, "metric_for_best_model": "rewards/margins"}
    tiny_model().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    ours = dpo(tmp_path, [callback(), record], model, held_out=PAIRS, **settings)
    ours.train()
    test = assert_tuned(tmp_path, record)["test"]
    ours.eval_dataset = ours.eval_dataset.select(split(range(32))[1])
    metrics = ours.evaluate()
    assert test["live"] == metrics["eval_rewards/margins"]
    assert test["score"] == metrics["eval_bema_rewards/margins"]


@pytest.mark.parametrize("metric", [None, "reward"])
def test_an_online_trainer_is_tuned_by_its_reward_and_never_by_its_loss(metric, tmp_path, capsys):
    import trl

    def reward(completions, **kwargs):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    prompts = Dataset.from_list([{"prompt": f"{n} is"} for n in range(8)])
    settings = {"num_generations": 2, "max_completion_length": 3, "log_completions": True}
    record = Recorder()
    grpo = trl.GRPOTrainer(
        tiny_model(),
        reward,
        arguments(tmp_path, trl.GRPOConfig, metric_for_best_model=metric, **settings),
        train_dataset=prompts,
        eval_dataset=prompts,
        processing_class=embedded_tokenizer(),
        callbacks=[callback(), record],
    )
    grpo.train()
    printed = capsys.readouterr().out.partition("train_runtime")[2]
    assert printed.count("Completion") == 1  # the table of the Trainer's own last log
    if metric is None:
        assert_untuned(tmp_path, record)
        assert "an online trainer's loss" in printed
    else:
        assert assert_tuned(tmp_path, record)["maximize"]


def test_dpo_reference_follows_the_average(tmp_path):
    check_reference_follows(tmp_path)


def test_so_it_does_under_the_experimental_trainer(tmp_path):
    from trl.experimental.bema_for_ref_model import DPOTrainer

    check_reference_follows(tmp_path, kind=DPOTrainer)


def test_a_trainer_that_makes_its_own_adapter_gets_a_reference_too(tmp_path):
    check_reference_follows(tmp_path, peft_config=lora())


def test_a_reference_adapter_follows_the_average(tmp_path):
    check_reference_follows(tmp_path, lambda: peft.get_peft_model(tiny_model(), lora()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (trainer, "Trainer has no `ref_model`"),
        (lambda *a: dpo(*a, sync_ref_model=True), "sync_ref_model"),
    ],
)
def test_a_reference_that_cannot_follow_is_refused_at_the_start(build, message, tmp_path):
    ours = build(tmp_path, [callback(**SYNC)])
    with pytest.raises(InputError, match=message):
        ours.train()
    assert ours.state.global_step == 0
