"""Settings of the metric sinks."""

from dataclasses import dataclass
from typing import Literal

from scale_bema.errors import InputError


@dataclass
class MetricsConfig:
    """Where metrics go besides `metrics.jsonl`, which is always written."""

    console_every: int = 10
    """Print every this many steps, and also the first step and each evaluation. 0: never."""

    tensorboard: bool = True
    """Write event files into the run's `tensorboard/`."""

    wandb_project: str | None = None
    """Log to this Weights & Biases project, or to `team/project`. W&B is off without it."""

    wandb_entity: str | None = None
    """The W&B team or user. Default: W&B's own."""

    wandb_name: str | None = None
    """The run's name in W&B. Default: $WANDB_NAME, or else the name of the run's folder."""

    wandb_mode: Literal["online", "offline"] | None = None
    """`offline` writes files for `wandb sync`. Default: $WANDB_MODE, or else online."""

    wandb_save_code: bool | None = None
    """Upload the code snapshot and its diffs to W&B. Default: W&B's `save_code`, or else no."""

    def __post_init__(self) -> None:
        if self.console_every < 0:
            raise InputError(f"console_every must be 0 or more, not {self.console_every}.")
        if self.wandb_mode not in (None, "online", "offline"):
            raise InputError(f"wandb_mode must be online or offline, not {self.wandb_mode!r}.")
        for name in ("wandb_entity", "wandb_name", "wandb_mode", "wandb_save_code"):
            if getattr(self, name) and not self.wandb_project:
                raise InputError(f"{name} is set, but W&B stays off without a wandb_project.")
        team = (self.wandb_project or "").rpartition("/")[0]
        if team and self.wandb_entity and team != self.wandb_entity:
            raise InputError(
                f"wandb_project names the team {team!r}, and wandb_entity {self.wandb_entity!r}."
            )
