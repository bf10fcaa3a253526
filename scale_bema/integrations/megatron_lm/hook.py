"""The hook for one call of `pretrain`, from its loaded checkpoint to the weights to ship."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatron.training import global_vars

from scale_bema.averaging.average_set import Choice
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import BEMA
from scale_bema.hook.finish import HeldOut
from scale_bema.hook.reporting import say
from scale_bema.integrations.megatron_lm import loop, records, saved_state
from scale_bema.integrations.megatron_lm.held_out import (
    Validation,
    ValidationBatches,
    loss_on_all_ranks,
)
from scale_bema.integrations.megatron_lm.results import Results
from scale_bema.provenance import SnapshotConfig


class PretrainHook:
    """The callback passes on Megatron's events. The rest comes from wrapping its functions."""

    def __init__(
        self,
        bema: BEMA,
        context: Any,
        *,
        lock: ExitStack,
        evaluate: str,
        export_to: Path | None,
        snapshot: SnapshotConfig | None,
        tune: bool,
        tune_examples: int | None,
    ) -> None:
        self._bema, self._context, self._evaluated = bema, context, Choice(evaluate)
        self._iteration = loop.train_counters(context).iteration
        self._swap, self._tune, self._tune_examples = ExitStack(), tune, tune_examples
        self._lock = lock
        self._closing_lines: list[str] = []
        self._sets: list[ValidationBatches] = []
        """The batches of each validation set that Megatron has just evaluated."""
        self._losses: list[float] = []
        """The loss that it found on each."""
        self._validations: deque[Validation] = deque(maxlen=2)
        self._validating = False
        self._exits = False
        """Whether Megatron has decided to exit from inside its training loop."""
        self._trained = False
        self._stopped = False
        """Whether training ended before its last iteration."""
        self._finished = False

        trains, root = not loop.skips_training(), global_vars.get_run_config().checkpoint.save
        folder = Path(root) if root and trains else None
        target = export_to or (folder and folder / BEMA_MODEL)
        self._results = trains and target and Results(bema, context, folder, target)
        self._records = None
        if folder and records.has_another_logger(folder):
            say(f"Warning: {folder} has another logger's metrics, so BEMA records none there.")
        elif folder:
            self._records = records.Records(folder, bema, self._iteration, snapshot)
        if trains and not folder:
            lost = "nothing is logged" if target else "the averaged weights are not written"
            say(f"Warning: without --save, {lost}. Their validation loss is only printed.")

        loop.intercept("save_checkpoint", self._save_checkpoint)
        loop.intercept("evaluate_and_print_results", self._validate)
        loop.intercept("evaluate", self._evaluate)
        loop.intercept("checkpoint_and_decide_exit", self._decide_exit)
        loop.intercept("maybe_finalize_async_save", self._finalize_saves)

    def start_step(self) -> None:
        self.swap_out()  # at the run's time limit, an evaluation sends no end event
        if self._records:
            self._records.start_step(self._context)

    def end_step(self) -> None:
        self._iteration = loop.running_iteration(self._context)
        if self._records:
            self._records.end_step(self._context, self._iteration)

    def swap_in(self) -> None:
        self.swap_out()
        if self._evaluated.weights != "live":
            self._swap.enter_context(self._bema.swapped(self._evaluated))

    def swap_out(self) -> None:
        self._swap.close()

    def end_training(self) -> None:
        self.swap_out()
        if self._records:
            self._records.flush()
        plan, counters = global_vars.get_run_config().train, loop.train_counters(self._context)
        self._iteration = max(self._iteration, counters.iteration)
        complete = self._iteration >= plan.train_iters or (
            plan.train_samples and counters.consumed_train_samples >= plan.train_samples
        )
        self._trained, self._stopped = True, not complete
        # Unless it exits here, Megatron goes on to its last checkpoint, validation and test.
        if self._exits:
            self._finish()
            say(*self._closing_lines)

    def _save_checkpoint(self, save: Callable, iteration: int, *args: Any, **kwargs: Any) -> Any:
        """Save the average just before the model.

        Megatron's checkpoint event fires after the save. A crash before the event would leave a
        checkpoint without the average, and after an asynchronous save the average has moved on.
        """
        self.swap_out()
        if self._records:
            self._records.flush()
        root = kwargs.get("save") or global_vars.get_run_config().checkpoint.save
        saved_state.save(self._bema, root, iteration)
        return save(iteration, *args, **kwargs)

    def _decide_exit(self, decide: Callable, *args: Any, **kwargs: Any) -> bool:
        self._exits = decide(*args, **kwargs)
        return self._exits

    def _finalize_saves(self, finalize: Callable, *args: Any, **kwargs: Any) -> None:
        """`pretrain` ends with this call, also if it never validated or a script's own code did."""
        finalize(*args, **kwargs)
        if self._trained and kwargs.get("terminate"):
            self._finish()
            self._lock.close()
            say(*self._closing_lines)

    def _validate(self, validate: Callable, *args: Any, **kwargs: Any) -> None:
        """Megatron evaluates and prints first, and the other weights then get the same batches."""
        if kwargs.get("is_test"):
            self._finish()
            validate(*args, **kwargs)
            return
        self._sets, self._losses, self._validating = [], [], True
        validate(*args, **kwargs)
        self._validating = False
        self.swap_out()
        if self._sets:
            known = {self._evaluated: self._losses}
            validation = Validation(self._bema, self._iteration, self._sets, known)
            self._validations.append(validation)
            # Megatron validates its last iteration twice. A curve has room for one of those.
            if self._present_validation() is validation:
                self._report(validation)
        self._finish()

    def _evaluate(self, evaluate: Callable, *args: Any, **kwargs: Any) -> Any:
        """Record the batches that a validation reads. It makes one such call for each set."""
        if not self._validating:  # a test, or a script's own call
            return evaluate(*args, **kwargs)
        counters = loop.train_counters(self._context)
        batches, result = ValidationBatches.record(counters, evaluate, *args, **kwargs)
        losses, _, timed_out = result
        if timed_out:
            self._sets.clear()
        elif batches.iterations:
            self._sets.append(batches)
            self._losses.append(loss_on_all_ranks(losses))
        return result

    def _present_validation(self) -> Validation | None:
        """The first validation of the present iteration, if it has had one."""
        return next((v for v in self._validations if v.iteration == self._iteration), None)

    def _report(self, validation: Validation) -> None:
        values, choices = validation.metrics(), validation.choices
        losses = " | ".join(f"{name}: {validation.loss(c):.6E}" for name, c in choices.items())
        say(f" BEMA validation loss at iteration {self._iteration} | {losses} |")
        if not loop.skips_training():
            records.log_to_megatron(self._iteration, values)
        if self._records:
            self._records.log(self._iteration, values)

    def _finish(self) -> None:
        """Write the weights to ship, at the first call after training."""
        if self._finished or not self._trained:
            return
        self._finished = True
        if self._records:
            self._records.close(stopped=self._stopped)
        if self._results:
            self._closing_lines = self._results.write(self._held_out())

    def _held_out(self) -> HeldOut | str:
        if self._stopped:
            return "the run stopped before its end"
        if not self._tune:
            return "tuning is off"
        if self._present_validation() is None:
            return "Megatron did not validate the last iteration"
        # The validation after training is the one that a launch from the last checkpoint repeats.
        *earlier, final = self._validations
        return final.held_out(self._tune_examples, earlier[0] if earlier else None)
