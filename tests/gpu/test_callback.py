"""`BEMACallback` in the real Trainer: mixed precision, tuning and a resume."""

from functools import partial

import pytest
import torch

from tests import oracle
from tests.contract.suite import SETTINGS, arrays, assert_close, exported
from tests.gpu.launch import failures_of


def train_and_resume(settings, offload, folder):
    import transformers

    from scale_bema import BEMACallback

    trajectory = []

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            trajectory.append(arrays(dict(model.named_parameters())))

        on_train_begin = on_step_end

    def trainer(name, *others):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (80, 6))]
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
            callbacks=[BEMACallback(**SETTINGS, offload=offload), *others],
        )

    trainer("whole", Recorder()).train()
    trainer("resumed").train(str(folder / "whole/checkpoint-4"))
    # A step that the scaler skipped has left the weights as they were.
    head = [weights["lm_head.weight"] for weights in trajectory]
    applied = [w for n, w in enumerate(trajectory) if not n or (head[n] != head[n - 1]).any()]
    assert len(applied) > 4
    whole, resumed = (arrays(exported(folder / name / "bema")) for name in ("whole", "resumed"))
    assert_close(whole, oracle.average(applied, **SETTINGS))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=2e-3)  # attention is not deterministic
    assert exported(folder / "whole/tuned").keys() == whole.keys()


CASES = {
    "bf16": partial(train_and_resume, {"bf16": True}, None),
    "fp16_state_on_host": partial(train_and_resume, {"fp16": True}, "all"),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CASES, tmp_path_factory.mktemp("callback"))


@pytest.mark.parametrize("case", CASES)
def test_the_callback(case, failures):
    if failure := failures.get(case):
        pytest.fail(failure, pytrace=False)
