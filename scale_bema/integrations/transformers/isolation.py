"""Evaluating part of a Trainer's held-out data without leaving a trace in the Trainer."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


@contextmanager
def isolated(trainer: Any, dataset: Any, *, loss_only: bool) -> Iterator[None]:
    """Inside, `trainer.evaluate()` reads `dataset`, and no callback or log learns of it.

    `dataset` is not passed to `evaluate`, because TRL would prepare it again, and a DPOTrainer with
    precomputed reference log-probs refuses that. Torch's random state is the swap's to restore.
    """
    with ExitStack() as undo:

        def replace(owner: Any, **values: Any) -> None:
            for name, value in values.items():
                if hasattr(owner, name):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)

        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        replace(trainer, eval_dataset=dataset, control=copy.copy(trainer.control))
        replace(trainer.state, log_history=[])
        replace(trainer.callback_handler, callbacks=[], eval_dataloader=None)
        replace(trainer._memory_tracker, skip_memory_metrics=True)
        # With persistent workers, the Trainer keeps one loader whatever the dataset.
        replace(trainer.args, dataloader_persistent_workers=False, dataloader_drop_last=False)
        # TRL collects metrics and completions between two logs, and writes the completions out.
        for name in ("_metrics", "_logs"):
            replace(trainer, **{name: copy.deepcopy(getattr(trainer, name, None))})
        replace(trainer, log_completions=False)
        if loss_only:
            replace(trainer, compute_metrics=None)
        yield


@contextmanager
def optimizer_in_eval_mode(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer keeps other weights in the model for evaluation than for steps."""
    training = any(group.get("train_mode") for group in optimizer.param_groups)
    if training:
        optimizer.eval()
    try:
        yield
    finally:
        if training:
            optimizer.train()
