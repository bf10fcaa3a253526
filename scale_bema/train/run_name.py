"""The default name of a run's folder, which lets the same command resume the same run.

The name is a hash of the settings that the user gave, so no new setting or changed default alters
it. Settings that are free to change at a resume, such as the layout and `steps`, are left out.
`epochs` counts, so that runs of different epochs can stand side by side, and so does `data.eval`,
since it decides which rows are left to train on.
"""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import steps
from scale_bema.data.config import KEY_SETTINGS
from scale_bema.errors import InputError, ScaleBemaError
from scale_bema.file_names import CHECKPOINTS, CONFIG
from scale_bema.provenance import redact
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.config import RunConfig, parse_config
from scale_bema.train.settings import FIXED_ON_RESUME, MUTUALLY_EXCLUSIVE, Settings

_DATA_SETTINGS = (*KEY_SETTINGS, "max_length", "weights")
"""With the sources, these decide which tokens a run trains on."""
_MICRO_BATCH_SIZE = 2
"""Stands for one that is not given. Unlike the default of that setting, it must never change."""
_FEATURES = ("bema", "lora")
"""Whether each is on counts in the name, whichever setting turned it on."""

# A run under an older name counts as the same if it agrees in the given settings and in these. The
# three that are taken out have defaults that follow the hardware or the length of the run.
_ALWAYS_COMPARED = {*FIXED_ON_RESUME, *_FEATURES, "data.train", "resume_from"}
_ALWAYS_COMPARED -= {"precision", "global_batch_size", "lr_warmup_iters"}
# A config.yaml holds these in another form than they are given in.
_NEVER_COMPARED = {*MUTUALLY_EXCLUSIVE, "data.eval", "bema.method", "bema.extra"}


def output_dir(config: RunConfig) -> Path:
    """`--output_dir`, or else `runs/MODEL-HASH`."""
    if config.output_dir is not None:
        return Path(config.output_dir)
    named = {
        name: value
        for name, value in _defining_settings(config, config.backend).items()
        if name in config.given or (name in _FEATURES and value)
    }
    # Only the examples in a step count, so a resume may trade micro-batch size for accumulation.
    if (count := named.pop("gradient_accumulation_steps", None)) and not config.global_batch_size:
        named["rank_batch_size"] = count * (config.micro_batch_size or _MICRO_BATCH_SIZE)
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{Path(config.model or 'tiny').name}-{digest[:10]}")


def refuse_restart_of_older_run(asked: RunConfig, resolved: Settings) -> None:
    """Raise if a new default folder would start again a run that an earlier release has begun.

    Those releases named a folder by another hash, of 8 digits. Its config.yaml says what it holds.
    """
    folder = output_dir(asked)
    if asked.output_dir is not None or folder.exists():
        return
    ours = redact(_defining_settings(resolved, asked.backend))  # as config.yaml is
    compared = (asked.given | _ALWAYS_COMPARED) - _NEVER_COMPARED

    for older in sorted(folder.parent.glob("*-" + "[0-9a-f]" * 8)):
        if not (checkpoints := steps.checkpoints(older / CHECKPOINTS)):
            continue
        try:
            saved = parse_config([f"--config={older / CONFIG}"])
        except ScaleBemaError:
            continue
        theirs = redact(_defining_settings(saved, saved.backend))
        if all(theirs.get(name) == ours.get(name) for name in compared):
            raise InputError(
                f"{older} holds a run with these settings at step {max(checkpoints)}, under the "
                f"name that an earlier release gave it. To go on with it, give --output_dir "
                f"{older}. To start a new run, give --output_dir {folder}."
            )


def _defining_settings(config: Settings, backend: BackendSettings) -> dict[str, Any]:
    """The settings that tell one run from another, each in one form however it was written."""
    names = (*FIXED_ON_RESUME, *MUTUALLY_EXCLUSIVE, "resume_from")
    found = {name: getattr(config, name) for name in names}
    found |= {name: v for name, v in asdict(backend).items() if name in backend.names_the_run}
    found |= {f"data.{role}": sources for role, sources in config.data.sources().items()}
    found |= {f"data.{name}": getattr(config.data, name) for name in _DATA_SETTINGS}
    # The settings of a feature that is off have no effect.
    averages, adapters = config.bema.averages(), config.lora.adapters()
    found |= {"bema": averages is not None, "lora": adapters is not None}
    found |= {f"bema.{name}": value for name, value in config.bema.given().items() if averages}
    found |= {f"lora.{name}": value for name, value in (adapters or {}).items()}
    return found
