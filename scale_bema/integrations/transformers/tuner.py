"""The end of `Trainer.train`: choosing the weights to ship, or saying why that was not possible."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from scale_bema.averaging.choice import Choice
from scale_bema.errors import CheckpointError, InputError, NonFiniteError
from scale_bema.file_names import BEMA_MODEL, BEST_BEMA_MODEL, EXPORT_RECORD, TUNED_MODEL
from scale_bema.hook import BEMA, shipping, tuning
from scale_bema.integrations.transformers import held_out
from scale_bema.integrations.transformers.evaluation import Evaluation
from scale_bema.integrations.transformers.held_out import CannotTune, Metric, Rows
from scale_bema.integrations.transformers.isolation import isolated, optimizer_in_eval_mode
from scale_bema.parallel import ranks
from scale_bema.text import printable


class Tuner:
    """Tunes at the step that the model holds. Every rank makes one, and takes the same branches."""

    def __init__(
        self, trainer: Any, bema: BEMA, evaluation: Evaluation, folder: Path, *, bema_metrics: bool
    ) -> None:
        self._trainer, self._bema, self._evaluation = trainer, bema, evaluation
        self._folder, self._metric = folder, Metric.of(trainer, bema_metrics=bema_metrics)
        self._barrier = ranks.StoreBarrier()

    def ship(self, best_checkpoint: Path | None) -> list[str]:
        """Write `tuned/` or `power/`, and return the run's closing lines.

        `best_checkpoint` is the earlier one that the model and the averages went back to, if any.
        """
        lines = []
        if best_checkpoint:
            lines.append(f"The live weights and the averages are those of {best_checkpoint}.")
        with optimizer_in_eval_mode(self._trainer.optimizer):
            try:
                result: shipping.Outcome | str = self._tune()
            except (CannotTune, InputError) as reason:
                result = str(reason).rstrip(".")
            try:
                return lines + self._write(result, best_checkpoint)
            except (CheckpointError, InputError, NonFiniteError) as error:  # raised on all ranks
                return [f"Tuning was skipped, and {self._folder / BEMA_MODEL} stands: {error}"]

    def _tune(self) -> shipping.Outcome:
        bema, metric = self._bema, self._metric
        with ranks.raise_on_all_ranks(CannotTune, "splitting eval_dataset"):
            choosing, checking = held_out.split(self._trainer, metric)
        first_ranks = ranks.broadcast_object(choosing)
        with ranks.raise_on_all_ranks():
            if choosing != first_ranks:
                raise CannotTune("the ranks' eval datasets differ in length")
        if why := shipping.why_not_tune(self._folder):
            raise CannotTune(why)
        self._rehearse({name: checking[name] + choosing[name] for name in choosing})
        try:
            found = tuning.tune(
                bema.averages,
                bema.progress,
                lambda choice: self._score(choice, choosing),
                maximize=metric.maximize,
            )
        except tuning.NoFiniteScore:
            raise CannotTune(f"no weights have a finite held-out {metric.name}") from None
        choices = {"live": Choice("live"), "bema": Choice(), "tuned": found.best}
        scores = {each: self._score(each, checking) for each in dict.fromkeys(choices.values())}
        return shipping.Outcome(
            found,
            bema.step,
            held_out.example_count(choosing),
            held_out.example_count(checking),
            {name: scores[choice] for name, choice in choices.items()},
            metric.name,
            metric.maximize,
        )

    def _rehearse(self, rows: Rows) -> None:
        """If the run has not evaluated yet, give each batch to all ranks at once.

        A bad example then fails on all of them, and they can go on. If it failed on one, the others
        would wait in a collective, and the job could only be ended.
        """
        history, world_size = self._trainer.state.log_history, ranks.world_size()
        evaluated = any(key.startswith("eval_") for entry in history for key in entry)
        if ranks.broadcast_object(evaluated) or world_size == 1:
            return
        size, repeated = self._trainer.args.eval_batch_size, {}
        for name, some in rows.items():
            batches = [(some[i : i + size] * size)[:size] for i in range(0, len(some), size)]
            repeated[name] = [row for batch in batches for row in batch * world_size]
        self._evaluate(Choice("live"), repeated, loss_only=True)

    def _score(self, choice: Choice, rows: Rows) -> float:
        """Rank 0's value, because `compute_metrics` may run on that rank only."""
        metrics = self._evaluate(choice, rows, loss_only=self._metric.is_loss)
        with ranks.raise_on_all_ranks(CannotTune, f"reading {self._metric.name}"):
            value = self._metric.read(metrics, rows) if ranks.rank() == 0 else 0.0
        return ranks.broadcast_object(value)

    def _evaluate(self, choice: Choice, rows: Rows, *, loss_only: bool) -> dict[str, Any]:
        trainer, why = self._trainer, None
        try:
            with isolated(
                trainer, held_out.select(trainer.eval_dataset, rows), loss_only=loss_only
            ):
                metrics = self._evaluation.once(choice)
                read = getattr(trainer.callback_handler.eval_dataloader, "dataset", ())
                if has_length(read) and len(read) > held_out.example_count(rows):
                    why = "the Trainer evaluates other examples than those of its eval_dataset"
        except Exception as error:
            if not self._barrier.arrive(wait=True):
                raise  # the other ranks wait for this one in a collective
            why = f"an evaluation raised {type(error).__name__}: {printable(str(error)[:300])}"
        else:
            self._barrier.arrive(wait=False)
        with ranks.raise_on_all_ranks():
            if why:
                raise CannotTune(why)
        return metrics

    def _write(self, result: shipping.Outcome | str, best_checkpoint: Path | None) -> list[str]:
        """`result` is a tuning, or the reason why there is none."""
        bema, folder, tokenizer = self._bema, self._folder, self._trainer.processing_class
        figures = self._logged_figures()
        if isinstance(result, str):
            checked = ranks.broadcast_object(bool(figures))
            lines = shipping.ship_untuned(bema, folder, result, tokenizer, checked=checked)
            with suppress(OSError):  # another user's folder may be unreadable
                if (folder / TUNED_MODEL / EXPORT_RECORD).exists():
                    lines.insert(1, f"{folder / TUNED_MODEL} is left from an earlier run.")
        else:
            measured = BEST_BEMA_MODEL if best_checkpoint else BEMA_MODEL
            figures[measured] = result.unseen["bema"], result.unseen["live"]
            live = str(best_checkpoint or "the Trainer's own model")
            lines = shipping.ship_tuned(bema, folder, result, tokenizer, live)
            if BEMA_MODEL not in figures:
                lines.insert(0, shipping.unchecked_note(folder))
        metric = self._metric
        warnings = [
            shipping.bema_warning(folder, *pair, metric.name, maximize=metric.maximize, name=name)
            for name, pair in figures.items()
        ]
        return [f"Warning: {warning}" for warning in warnings if warning] + lines

    def _logged_figures(self) -> dict[str, tuple[float, float]]:
        """The metric of `bema/` and of the live weights, if the run evaluated its last step."""
        state, name = self._trainer.state, self._metric.name
        for entry in reversed(state.log_history):
            averaged, live = entry.get(f"eval_bema_{name}"), entry.get(f"eval_{name}")
            if entry.get("step") == state.global_step and None not in (averaged, live):
                return {BEMA_MODEL: (averaged, live)}
        return {}
