"""Which of a run's weights to use, and where to get them."""

import math
import shlex
from typing import NamedTuple

from scale_bema.averaging.methods import METHODS
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, POWER_MODEL, TUNED_MODEL
from scale_bema.report.run import LIVE, TUNED, Run, Weights
from scale_bema.text import against


class Location(NamedTuple):
    """A folder, or a command that writes one."""

    text: str
    is_command: bool = False

    @property
    def lead(self) -> str:
        return "export them with" if self.is_command else "they are in"


class Advice(NamedTuple):
    words: str
    location: Location | None = None
    step: int | None = None
    weights: Weights | None = None

    @property
    def sentence(self) -> str:
        if self.location is None:
            return f"{self.words}."
        return f"{self.words}; {self.location.lead} {self.location.text}"


def advise(run: Run) -> Advice:
    """Recommend the lowest held-out loss at the newest step whose weights are still on disk."""
    saved = {*run.checkpoints, *run.exports.values(), run.last_step}
    for step in sorted(saved, reverse=True):
        if advice := _advise_by_score(run, step) or _advise_at(run, step):
            return advice
    lack = "This folder holds no weights to recommend"
    if run.from_trainer_state:
        lack = "A Trainer's state names no weights to recommend"
    for step, losses in reversed(run.held_out.items()):
        if ranked := _ranked(losses):
            return Advice(
                f"{lack}; at step {step:,} the lowest held-out loss, {losses[ranked[0]]:.4f}, "
                f"was that of {_name(run, ranked[0], step)}"
            )
    return Advice(f"{lack}, and no finite held-out loss")


def _advise_at(run: Run, step: int) -> Advice | None:
    # The tuned weights' loss is biased low on the examples that they were chosen on.
    unseen = run.unseen(step)
    losses = unseen or run.held_out.get(step, {})
    if LIVE not in losses:
        if run.from_pretrain and run.has_export(POWER_MODEL, step):  # as the run said at its end
            power = Weights("power")
            words = f"Use {_name(run, power, step)} of step {step:,}, the safe ones without tuning"
            return Advice(words, Location(str(run.folder / POWER_MODEL)), step, power)
        location = _location(run, LIVE, step)
        words = f"Use the live weights of step {step:,}, since no average was compared with them"
        return location and Advice(words, location, step, LIVE)
    for weights in _ranked(losses):
        if location := _location(run, weights, step):
            absent = "is not exported" if run.from_pretrain else "is no longer saved"
            words = f"Use {_name(run, weights, step)} at step {step:,}, "
            words += _why(weights, losses, absent)
            words += ", on the examples that took no part in tuning" if unseen else ""
            return Advice(words, location, step, weights)
        if weights == LIVE:  # whatever follows is no better
            break
    return None


def _advise_by_score(run: Run, step: int) -> Advice | None:
    """For a run that was tuned at `step` by a metric such as exact match, in place of the loss."""
    if not (run.tuning and run.tuning.step == step and run.tuning.maximize):
        return None
    live, tuned = (run.tuning.unseen.get(name) or 0.0 for name in ("live", "tuned"))
    weights, scores = (LIVE, (live, tuned)) if live > tuned else (TUNED, (tuned, live))
    words = (
        f"Use {_name(run, weights, step)} at step {step:,}, with a held-out {run.tuning.metric} of "
        f"{against(*scores)} for the {'tuned' if weights == LIVE else 'live'} weights, on the "
        f"examples that took no part in tuning"
    )
    location = _location(run, weights, step)
    return location and Advice(words, location, step, weights)


def _ranked(losses: dict[Weights, float]) -> list[Weights]:
    """Best first. In a tie the live weights lead, and then those that have a folder."""
    finite = [weights for weights, loss in losses.items() if not math.isnan(loss)]
    favoured = (LIVE, _main(losses), TUNED)
    return sorted(finite, key=lambda w: (losses[w], *(w != other for other in favoured)))


def _main(losses: dict[Weights, float]) -> Weights | None:
    """What bema/ holds: the main average, as its method defines it."""
    return next((weights for weights in map(Weights, METHODS) if weights in losses), None)


def _why(chosen: Weights, losses: dict[Weights, float], absent: str) -> str:
    loss = losses[chosen]
    # Tuned weights that tie with the live ones are the live ones.
    averages = (w for w in _ranked(losses) if w != LIVE and (w, losses[w]) != (TUNED, loss))
    rival = LIVE if chosen != LIVE else next(averages, None)
    if rival is None:
        others = "no average has a finite one" if len(losses) > 1 else "no average was evaluated"
        return f"with a held-out loss of {loss:.4f} ({others})"
    other = losses[rival]
    if math.isnan(other):
        return f"with a held-out loss of {loss:.4f} (that of the live weights is not finite)"
    whose = "the live weights" if rival == LIVE else "the best average"
    gone = f", which {absent}" if other < loss else ""
    return f"with a held-out loss of {against(loss, other)} for {whose}{gone}"


def _name(run: Run, weights: Weights, step: int) -> str:
    if weights == TUNED and run.tuning and run.tuning.step == step:
        return f"the tuned weights ({run.tuning.best})"
    name = f"the {Weights(weights.kind)} weights"
    return name if weights.average is None else f"{name} of the average {weights.average}"


def _location(run: Run, weights: Weights, step: int) -> Location | None:
    winner = run.tuning.best if run.tuning and run.tuning.step == step else None
    if weights == TUNED and not winner:
        return None
    folders: dict[Weights | None, str] = {LIVE: LIVE_MODEL, TUNED: TUNED_MODEL}
    if run.from_pretrain:
        folders[Weights("power")] = POWER_MODEL
    folders[_main(run.held_out.get(step, {}))] = BEMA_MODEL
    name = folders.get(weights)
    if name and run.has_export(name, step) and run.exports.get(LIVE_MODEL, step) == step:
        return Location(str(run.folder / name))
    if step not in run.checkpoints:
        return None
    if run.from_pretrain:  # only Megatron can read an average out of its checkpoint
        return Location(str(run.checkpoints[step])) if weights == LIVE else None
    options: dict[str, object] = {"weights": weights.kind, "average": weights.average}
    if weights == TUNED and winner:
        options = {"weights": winner.weights, "average": winner.average}
        options["alpha"] = winner.alpha if winner.searched else None
        options["shrink"] = winner.shrink
    label = "-".join(filter(None, [weights.average, weights.kind]))
    options["output_dir"] = str(run.folder / f"step-{step}-{label}")
    # With `=`, a value may start with a dash.
    flags = [f"--{name}={shlex.quote(str(v))}" for name, v in options.items() if v is not None]
    words = ["scale-bema export", shlex.quote(str(run.checkpoints[step])), *flags]
    return Location(" ".join(words), is_command=True)
