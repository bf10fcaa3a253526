"""Greedy decoding on all ranks in step.

Under ZeRO-3 each forward pass gathers weights from every rank, so a rank whose answers are
finished must go on until those of all ranks are.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from scale_bema.parallel import ranks
from scale_bema.train.evaluation import Interrupted
from scale_bema.train.preemption import StopSignals


def greedy(
    model: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stop_ids: Collection[int],
    signals: StopSignals,
) -> list[list[int]]:
    """Each prompt's continuation, which may go on past its stop token. A collective.

    `max_new_tokens` is the same on all ranks. `prompts` may be empty.
    """
    rows, device = prompts or [[0]], model.device
    width = max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    stops = torch.tensor(sorted(stop_ids), device=device)

    def all_ranks_are_done(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        stopped = torch.isin(so_far[: len(prompts), width:], stops).any(dim=1)
        unfinished, signalled = ranks.all_reduce_sum([not stopped.all(), signals.received])
        if signalled:
            raise Interrupted
        return torch.full((len(rows),), not unfinished, device=device)

    # `generate` would take sampling, penalties and stop tokens from the model's own settings.
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=max_new_tokens, pad_token_id=0)
    try:
        output = model.eval().generate(
            tokens,
            attention_mask=mask,
            use_cache=True,
            stopping_criteria=[all_ranks_are_done],
            synced_gpus=False,
        )
    finally:
        model.generation_config = own
    return output[: len(prompts), width:].tolist()
