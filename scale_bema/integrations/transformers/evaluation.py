"""Adding the averaged weights' metrics to each of a Trainer's evaluations."""

import sys
from collections.abc import Callable
from typing import Any

from transformers import ProgressCallback

from scale_bema.hook import BEMA

Metrics = dict[str, Any]

_VLLM_STEPS = ("_last_loaded_step", "_last_vllm_sync_step")
"""Where TRL's online trainers note the step whose weights vLLM holds."""


class Evaluation:
    """Runs `Trainer.evaluate` twice, and lets callbacks see one evaluation with both results.

    It takes two whole calls, because subclasses compute metrics in `evaluate` and in `log` too. The
    averaged pass is first and silent, so its results are there when the live ones are reported.
    The `on_...` methods wrap the events of the same names in the Trainer's callback handler.
    """

    def __init__(self, trainer: Any, bema: BEMA) -> None:
        self._trainer, self.bema = trainer, bema
        self._silent = False
        self._averaged: dict[str, tuple[str, Any]] | None = None
        """While evaluating: for a live metric, the name and value of the averaged one."""

    def evaluate(self, evaluate: Callable[..., Metrics], *args: Any, **kwargs: Any) -> Metrics:
        if self._averaged is not None:  # it calls itself for each of several datasets
            return evaluate(*args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
        self._averaged = {}
        try:
            # A schedule-free optimizer moves the weights when an evaluation starts. Inside the
            # swap, that move would be undone without its knowledge.
            if callable(getattr(self._trainer.optimizer, "eval", None)):
                self._trainer.optimizer.eval()
            with self.bema.swapped():
                averaged = self._silent_pass(lambda: evaluate(*args, **kwargs))
            self._averaged = {
                key: (name, value)
                for key, value in (averaged or {}).items()
                if (name := _averaged_name(key, prefix))
            }
            return self._add_averaged(evaluate(*args, **kwargs))
        finally:
            self._averaged = None

    def once(self) -> Metrics:
        """Evaluate only the weights that the model holds."""
        self._averaged = {}
        try:
            return self._silent_pass(self._trainer.evaluate)
        finally:
            self._averaged = None

    def on_log(self, event: Callable, args: Any, state: Any, control: Any, logs: Metrics) -> Any:
        if self._silent:
            return control
        if self._averaged and state.log_history:
            self._add_averaged(state.log_history[-1])
        return event(args, state, control, self._add_averaged(logs))

    def on_evaluate(
        self, event: Callable, args: Any, state: Any, control: Any, metrics: Metrics
    ) -> Any:
        if not self._silent:
            return event(args, state, control, self._add_averaged(metrics))
        self._show_progress("on_evaluate", args, state, control)
        return control

    def on_prediction_step(self, event: Callable, args: Any, state: Any, control: Any) -> Any:
        if not self._silent:
            return event(args, state, control)
        self._show_progress("on_prediction_step", args, state, control)
        return control

    def _show_progress(self, event: str, *args: Any) -> None:
        """Of all callbacks, only the progress bar learns of a silent pass."""
        handler = self._trainer.callback_handler
        for callback in handler.callbacks:
            if isinstance(callback, ProgressCallback):
                getattr(callback, event)(*args, eval_dataloader=handler.eval_dataloader)

    def _silent_pass(self, evaluate: Callable[[], Metrics]) -> Metrics:
        history = self._trainer.state.log_history
        length = len(history)
        self._silent = True
        self._expire_vllm_weights()
        try:
            return evaluate()
        finally:
            self._silent = False
            del history[length:]
            self._expire_vllm_weights()

    def _expire_vllm_weights(self) -> None:
        """TRL sends vLLM the weights once a step. A swap changes them within a step."""
        if getattr(self._trainer, "use_vllm", False):
            for name in _VLLM_STEPS:
                if hasattr(self._trainer, name):
                    setattr(self._trainer, name, -sys.maxsize)

    def _add_averaged(self, metrics: Metrics) -> Metrics:
        if self._averaged and metrics:
            metrics.update([self._averaged[key] for key in metrics if key in self._averaged])
        return metrics


def _averaged_name(key: str, prefix: str) -> str | None:
    """`eval_loss` becomes `eval_bema_loss`. TRL's own metrics say `eval` under any prefix."""
    for start in (prefix, "eval"):
        if key.startswith(f"{start}_"):
            return f"{start}_bema{key.removeprefix(start)}"
    return None
