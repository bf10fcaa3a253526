"""TRL's DPOTrainer with a reference model that follows the average."""

from datasets import Dataset
from transformers import TrainerCallback

from scale_bema.data.embedded import embedded_tokenizer
from tests.contract.suite import arrays, assert_close, assert_same
from tests.engines.torch.jobs import whole
from tests.integrations.transformers.trainers import (
    Recorder,
    arguments,
    callback,
    tiny_model,
    weights_in,
)

PAIRS = [{"prompt": f"{n} is", "chosen": f" {n}", "rejected": " odd"} for n in range(32)]
SYNC = {"update_ref_model": True, "ref_model_update_freq": 3, "ref_model_update_after": 1}


def dpo(folder, callbacks, model=None, kind=None, peft_config=None, held_out=None, **changes):
    import trl

    settings = arguments(folder, trl.DPOConfig, activation_checkpointing=False, **changes)
    return (kind or trl.DPOTrainer)(
        model or tiny_model(),
        None if model or peft_config else tiny_model(seed=1),
        settings,
        train_dataset=Dataset.from_list(PAIRS),
        eval_dataset=held_out and Dataset.from_list(held_out),
        processing_class=embedded_tokenizer(),
        callbacks=callbacks,
        peft_config=peft_config,
    )


def gathered(parameter):
    if not hasattr(parameter, "ds_id"):
        return whole(parameter)
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return whole(parameter)


class Watcher(TrainerCallback):
    """Keeps the reference's weights after each step, under the names of the trained ones."""

    def __init__(self, trainer):
        self.trainer, self.seen = trainer, {}
        trainer.add_callback(self)

    def on_step_end(self, args, state, control, **kwargs):
        model = self.trainer.ref_model
        if model is None:
            named = {n: p for n, p in self.trainer.model.named_parameters() if ".ref." in n}
        else:
            for module in model.modules():
                getattr(module, "reshard", lambda: None)()
            named = dict(getattr(model, "module", model).named_parameters())
        weights = {name.replace(".ref.", ".default."): gathered(p) for name, p in named.items()}
        self.seen[state.global_step] = arrays(weights)


def check_reference_follows(folder, model=lambda: None, **changes):
    """It is updated at steps 1, 4 and 7, and a run that resumes at step 5 goes on alike."""
    record = Recorder()
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 5} | changes
    # Both now: once a ZeRO-3 Trainer exists, the same seed gives other frozen weights.
    first, second = model(), model()
    trainer = dpo(folder / "whole", [callback(**SYNC), record], first, **settings)
    watcher = Watcher(trainer)
    trainer.train()
    for step, weights in watcher.seen.items():
        assert_close(weights, record.power(step - (step - 1) % 3))
    assert_close(watcher.seen[8], record.power(7))

    resumed = dpo(folder / "resumed", [callback(**SYNC)], second, **settings)
    resumed.train(str(folder / "whole" / "checkpoint-5"))
    assert_same(weights_in(folder / "resumed" / "bema"), weights_in(folder / "whole" / "bema"))
