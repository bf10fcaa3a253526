"""`BEMACallback` in the real Trainer: mixed precision, tuning, a resume, and the state's place."""

import json
from functools import partial
from unittest import mock

import pytest
import torch

from tests import oracle
from tests.contract.suite import SCHEDULES, arrays, assert_close, exported
from tests.gpu.launch import failures_of

SETTINGS = SCHEDULES | {"gamma": 2}


def train_and_resume(settings, offload, folder, *, moves):
    """`moves` says whether the power average should go from the host to the card."""
    import transformers

    from scale_bema import BEMACallback

    trajectory, on_card = [], []
    ours, again = (BEMACallback(**SETTINGS, offload=offload) for _ in range(2))

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            trajectory.append(arrays(dict(model.named_parameters())))
            tensors = ours.bema._average.state
            on_card.append({name for name in tensors for t in tensors[name] if t.is_cuda})

        on_train_begin = on_step_end

    def trainer(name, *callbacks):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (80, 6))]
        arguments = transformers.TrainingArguments(
            str(folder / name),
            max_steps=7,
            save_steps=4,
            learning_rate=1e-2,
            adam_epsilon=1e-4,
            per_device_train_batch_size=2,
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        return transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            arguments,
            train_dataset=rows[:64],
            eval_dataset=rows[64:],
            callbacks=[*callbacks],
        )

    trainer("whole", ours, Recorder()).train()
    trainer("resumed", again).train(str(folder / "whole/checkpoint-4"))
    # A step that the scaler skipped has left the weights as they were.
    head = [weights["lm_head.weight"] for weights in trajectory]
    applied = [w for n, w in enumerate(trajectory) if not n or (head[n] != head[n - 1]).any()]
    assert len(applied) > 4
    assert on_card == [set(), set()] + [{"power"} if moves else set()] * 6
    assert all(tensor.is_cuda == moves for tensor in again.bema._average.state["power"])

    for name, in_oracle in (("power", "power"), ("standard", "bema")):
        whole, resumed = (arrays(dict(each.bema.named_tensors(name))) for each in (ours, again))
        assert_close(whole, oracle.average(applied, in_oracle, **SETTINGS))
        # Attention is not deterministic.
        torch.testing.assert_close(resumed, whole, rtol=0, atol=2e-3)
    record = json.loads((folder / "whole/bema/scale_bema.json").read_text())
    assert record["weights"] == "mix"
    shipped = arrays(exported(folder / "whole/bema"))
    expected = oracle.mix(applied, record["mix"], **SETTINGS)
    torch.testing.assert_close(shipped, expected, rtol=0, atol=1e-5, check_dtype=False)


def on_a_full_card(folder):
    _, total = torch.cuda.mem_get_info()
    with mock.patch("torch.cuda.max_memory_allocated", return_value=total):
        train_and_resume({"bf16": True}, None, folder, moves=False)


CASES = {
    "bf16": partial(train_and_resume, {"bf16": True}, None, moves=True),
    "fp16": partial(train_and_resume, {"fp16": True}, None, moves=True),
    "full_card": on_a_full_card,
    "fp16_state_on_host": partial(train_and_resume, {"fp16": True}, "all", moves=False),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CASES, tmp_path_factory.mktemp("callback"))


@pytest.mark.parametrize("case", CASES)
def test_the_callback(case, failures):
    if failure := failures.get(case):
        pytest.fail(failure, pytrace=False)
