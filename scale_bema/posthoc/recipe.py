"""How `scale-bema average` weighs each checkpoint, worked out from their steps alone.

The hook's methods make one update at each checkpoint. `mean` and `wsm` exist only here, because
they need to know where the run ends. The command's help lists them, so this imports no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.blend import LIVE, THETA0, Blend, Update
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import METHOD_CLASSES, Clock
from scale_bema.errors import InputError
from scale_bema.export.record import ExportRecord
from scale_bema.text import first_few

if TYPE_CHECKING:
    from scale_bema.posthoc.inputs import Inputs

NEGLIGIBLE = 1e-9
"""Early checkpoints that together weigh less are not read. fp32 resolves 6e-8."""

_NEARLY_ALL = 0.9
"""If the last checkpoint weighs this much, the user is told that little was averaged."""
_CONFIG = [field.name for field in fields(BEMAConfig)]


def _mean(steps: Sequence[int]) -> list[float]:
    """Equal weights, however the steps are spaced."""
    return [1 / count for count in range(1, len(steps) + 1)]


def _wsm(steps: Sequence[int]) -> list[float]:
    """Weights that stand in for a 1 − √x decay of the learning rate (arXiv 2507.17634).

    The movement between two checkpoints is scaled by the decay's value halfway between them, so a
    checkpoint's weight is the fall of the decay over the steps nearest to it. The steps are padded
    by one gap at each end, so that a linear decay over even steps would give `mean`.
    """
    if len(steps) == 1:
        return [1.0]
    padded = [2 * steps[0] - steps[1], *steps, 2 * steps[-1] - steps[-2]]
    halfway = [(earlier + later) / 2 for earlier, later in pairwise(padded)]
    fallen = [math.sqrt(step - halfway[0]) for step in halfway]
    return [1 - before / after for before, after in pairwise(fallen)]


MERGES: dict[str, Callable[[Sequence[int]], list[float]]] = {"mean": _mean, "wsm": _wsm}
"""Each gives the β with which every checkpoint enters a running mean. The first β is 1."""


@dataclass(frozen=True)
class Recipe:
    updates: Mapping[int, list[Update]]
    """The updates to make at each checkpoint, under the keys of `Inputs.checkpoints`."""
    result: Blend
    """How the state is read at the last checkpoint."""
    origin: int | None
    """The step of θ₀. None if θ₀ has no weight in the result."""
    record: ExportRecord
    notes: list[str]


def make_recipe(inputs: Inputs, settings: Mapping[str, Any]) -> Recipe:
    """`settings` are the flags that were given, by name."""
    # The default is the power average, as for the hook before tuning.
    flags_of_bema_only = settings.keys() & (_flags("bema") - _flags("power"))
    name = settings.get("method", "bema" if flags_of_bema_only else "power")
    _check_flags(name, settings)
    if name in MERGES:
        recipe = _merge(inputs, name, settings.get("last"))
    elif inputs.why_no_steps:
        raise InputError(
            f"--method {name} needs steps that rise from folder to folder, but "
            f"{inputs.why_no_steps}. `--method mean` and `--method wsm` need none."
        )
    else:
        recipe = _hook_method(inputs, name, settings)
    if inputs.run:
        return recipe
    folders = [str(inputs.checkpoints[key]) for key in recipe.updates]
    return replace(recipe, record=replace(recipe.record, folders=folders))


def _flags(name: str) -> set[str]:
    """The settings that a method takes."""
    if name in MERGES:
        return {"method", "last"}
    method = METHOD_CLASSES[name]
    return {*_CONFIG, *filter(None, [method.read_argument]), "initial"} - set(
        method.unused_settings
    )


def _check_flags(name: str, settings: Mapping[str, Any]) -> None:
    for flag in settings:
        if flag not in _flags(name):
            owners = " or ".join(f'"{m}"' for m in (*METHOD_CLASSES, *MERGES) if flag in _flags(m))
            raise InputError(
                f"--{flag} does not apply to --method {name}. Only method {owners} takes it."
            )
    if "initial" not in settings:
        return
    if settings.get("method") == "power" and "shrink" not in settings:
        raise InputError("--method power needs no --initial, except for --shrink. Leave it out.")
    if start := settings.get("update_after"):
        raise InputError(
            f"--initial and --update_after {start} both say where θ₀ comes from. Give only one."
        )


def _merge(inputs: Inputs, name: str, last: int | None) -> Recipe:
    total = len(inputs.checkpoints)
    count = total if last is None else last
    if not 1 <= count <= total:
        raise InputError(f"--last is from 1 to {total}, the number of checkpoints, not {count}.")
    keys = list(inputs.checkpoints)[-count:]
    betas = MERGES[name](keys)
    updates = {key: [Update(name, LIVE, beta)] for key, beta in zip(keys, betas, strict=True)}
    coefficients = _coefficients(betas)
    notes = [_describe_coefficients(inputs, keys, coefficients)]
    if inputs.run and last is None:
        notes.append("A run's early checkpoints can spoil the mean. --last N leaves them out.")
    record = ExportRecord(name, keys[-1], checkpoints=keys, coefficients=coefficients)
    if inputs.why_no_steps:
        record = replace(record, step=0, checkpoints=None)
        notes.insert(0, f"The folders count as evenly spaced and in order: {inputs.why_no_steps}.")
    return Recipe(updates, Blend(name), None, record, notes)


def _hook_method(inputs: Inputs, name: str, settings: Mapping[str, Any]) -> Recipe:
    """Replay one of the hook's methods, with an update at each checkpoint."""
    choice = Choice(alpha=settings.get("alpha"), shrink=settings.get("shrink"))
    given = {key: value for key, value in settings.items() if key in _CONFIG}
    start, end = given.get("update_after", 0), max(inputs.checkpoints)
    every = given.get("update_freq")
    steps = [s for s in inputs.checkpoints if s > start and (s - start) % (every or 1) == 0]
    if not steps:
        which = f" at a multiple of {every} steps" if every else ""
        raise InputError(
            f"{inputs.run or 'The list'} has no checkpoint{which} after step {start}, so there "
            f"is nothing to average. Its last is at step {end}."
        )
    # The config checks its schedules at the first update, which it expects after `update_freq`.
    config = BEMAConfig(**{"update_freq": steps[0] - start, **given, "method": name})
    if name == "power":
        weight_up_to = {s: ((s - start) / (end - start)) ** (config.gamma + 1) for s in steps}
        steps = [step for step in steps if weight_up_to[step] > NEGLIGIBLE]
    method = METHOD_CLASSES[name](config)
    updates = {
        step: method.updates(Clock(step, start, before))
        for before, step in pairwise([start, *steps])
    }
    weights = method.readable_weights[0]
    result = method.read(weights, Clock(end, start, steps[-1]), *choice.values.values())
    alpha = sum(result.alphas) if name == "bema" else None
    record = ExportRecord(weights, end, alpha, choice.shrink, bema=config, checkpoints=steps)
    if name != "power":
        return Recipe(updates, result, start, record, _describe_updates(start, steps))

    coefficients = _coefficients([update.beta for (update,) in updates.values()])
    notes = [_describe_coefficients(inputs, steps, coefficients)]
    if coefficients[-1] >= _NEARLY_ALL:
        notes.append(
            f"The result is nearly the last checkpoint, which has {coefficients[-1]:.1%} of the "
            f"weight: no other is close enough to it for --gamma {config.gamma:g}. A smaller "
            f"--gamma, or `--method mean --last N`, reaches further back."
        )
    origin = start if THETA0 in result.terms else None
    return Recipe(updates, result, origin, replace(record, coefficients=coefficients), notes)


def _coefficients(betas: Sequence[float]) -> list[float]:
    """Each checkpoint's final weight in a running mean, given the β of each update."""
    newest_first, left = [], 1.0
    for beta in reversed(betas):
        newest_first.append(left * beta)
        left *= 1 - beta
    return newest_first[::-1]


def _describe_coefficients(inputs: Inputs, keys: list[int], coefficients: list[float]) -> str:
    names = [inputs.name(key) if inputs.run else inputs.checkpoints[key] for key in keys]
    shares = [f"{name} {share:.1%}" for name, share in zip(names, coefficients, strict=True)]
    return f"Averaging {len(keys)} checkpoint(s). From the last: {first_few(shares[::-1], 5)}."


def _describe_updates(start: int, steps: list[int]) -> list[str]:
    lines = [f"{len(steps)} update(s), at steps {steps[0]} to {steps[-1]}."]
    spans = list(pairwise([start, *steps]))
    gaps = sorted(later - earlier for earlier, later in spans)
    earlier, later = max(spans, key=lambda span: span[1] - span[0])
    # The usual gap is the second smallest, because a run's last checkpoint often comes early.
    if later - earlier > (usual := gaps[min(1, len(gaps) - 1)]):
        lines.append(
            f"There is no checkpoint between steps {earlier} and {later}, though others are "
            f"{usual} apart. Each makes one update, so the average lags more than it would have."
        )
    return lines
