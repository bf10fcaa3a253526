"""A batch for PPO, GRPO and their kin."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from jaxtyping import Float, Integer
from torch import Tensor

from scale_bema.batches.data_parallel import GlobalBatch
from scale_bema.batches.rows import RESPONSE_ALIGNED

PerResponseToken = Annotated[Float[Tensor, "batch response_len"] | None, RESPONSE_ALIGNED]


@dataclass(frozen=True, eq=False, kw_only=True)
class RLBatch(GlobalBatch):
    """Rollouts, and what a step works out for them. Each field is None until it is known."""

    rewards: Annotated[Float[Tensor, " batch"] | None, "0 on filler rows"] = None
    """The reward of each whole response."""
    token_rewards: PerResponseToken = None
    """Rewards that fall on single tokens."""
    advantages: PerResponseToken = None
    returns: PerResponseToken = None
    values: PerResponseToken = None
    """The critic's estimates."""
    old_log_probs: PerResponseToken = None
    """Under the policy before this step's updates."""
    ref_log_probs: PerResponseToken = None
    """Under the reference policy."""
    rollout_log_probs: PerResponseToken = None
    """As the inference engine gave them, for correcting its difference from the trainer."""
    kl: PerResponseToken = None
    """The estimate of the divergence from the reference policy."""
    expert_indices: Annotated[Integer[Tensor, "batch seq_len layers top_k"] | None, "as tokens"] = (
        None
    )
    """The experts that a MoE model chose in the rollout, for replaying its routing."""
    pixel_values: list[Tensor | None] | None = None
    """Each row's image patches."""
    image_grid_thw: list[Tensor | None] | None = None
    """The time, height and width of each row's images, in patches."""
    uids: list[Any] | None = None
    """Each row's id. Rollouts of one prompt may share one."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What holds for the whole batch. Every part gets all of it."""
