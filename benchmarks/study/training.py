"""A plain torch training loop, and the two scores. Nothing here knows of averaging."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_wsd_schedule

from scale_bema.batches import Example

WARMUP_SHARE, COOLDOWN_SHARE = 0.05, 0.2
IGNORED = -100
_EVAL_TOKENS = 1024


def adamw(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, rate, weight_decay=0.0, fused=True)


def new_scheduler(optimizer: torch.optim.Optimizer, schedule: str, steps: int) -> LRScheduler:
    """The schedules differ in how many last steps the rate takes to fall linearly to zero."""
    warmup = round(WARMUP_SHARE * steps)
    falling = {"constant": 0, "decay": steps - warmup, "cooldown": round(COOLDOWN_SHARE * steps)}
    return get_wsd_schedule(optimizer, warmup, falling[schedule], steps, decay_type="linear")


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[Example],
    *,
    steps: int,
    batch_size: int,
    schedule: str,
    seed: int,
) -> None:
    """The order of the examples follows from the seed, so all schedules see the same batches."""
    scheduler = new_scheduler(optimizer, schedule, steps)
    shuffler, queue = random.Random(seed), []
    model.train()
    for _ in range(steps):
        if len(queue) < batch_size:
            queue = shuffler.sample(examples, len(examples))
        tokens, labels = _collate([queue.pop() for _ in range(batch_size)])
        model(tokens, labels=labels, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def loss(model: nn.Module, examples: Sequence[Example]) -> float:
    """The mean over all response tokens."""
    by_length = sorted(examples, key=lambda example: len(example.tokens))
    batch_size = max(1, _EVAL_TOKENS // len(by_length[-1].tokens))
    total = 0.0
    for start in range(0, len(by_length), batch_size):
        tokens, labels = _collate(by_length[start : start + batch_size])
        mean = model(tokens, labels=labels, use_cache=False).loss
        total += mean.item() * (labels != IGNORED).sum().item()
    return total / sum(example.response_len for example in examples)


@torch.no_grad()
def accuracy(model: nn.Module, examples: Sequence[Example]) -> float:
    """The share of answers sampled at temperature 1 that are right in every token.

    All prompts have one length, as have all answers. Every call draws the same random numbers, so
    that two sets of weights differ by less luck.
    """
    tokens, _ = _collate(examples)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        prompts = tokens[:, : examples[0].prompt_len]
        sampled = model.generate(prompts, do_sample=True, top_k=0, max_length=tokens.shape[1])
    return (sampled == tokens).all(dim=1).float().mean().item()


def _collate(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Padding is on the right, where a causal model needs no attention mask."""
    rows = [torch.tensor(example.tokens) for example in examples]
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    for row, example in zip(labels, examples, strict=True):
        row[: example.prompt_len] = IGNORED
    return pad_sequence(rows, batch_first=True), labels
