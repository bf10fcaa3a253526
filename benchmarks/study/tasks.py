"""What the study trains: each task's model, examples and length. It pre-trains the small ones."""

import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.study import data, training
from scale_bema.batches import Example
from scale_bema.hook.finish import HeldOut, Score

PRETRAINING_RATE = 2e-3
PRETRAINING_SEED = RATE_SEED = 1000
"""Apart from the seeds that are reported, which count from 0."""


@dataclass(frozen=True)
class Task:
    name: str
    new_model: Callable[[], nn.Module]
    train: Sequence[Example]
    held_out: Sequence[Example]
    steps: int
    batch_size: int
    rates: Sequence[float]
    """The peak learning rates to choose from."""
    sampled: bool = False
    """Whether the accuracy of sampled answers is measured too."""

    def test_split(self) -> list[Example]:
        """The held-out examples that take no part in tuning, as the trainer divides them."""
        unscored = HeldOut(len(self.held_out), lambda rows: Score(math.nan, 0))
        return [self.held_out[row] for row in unscored.splits().test]

    def start(self, rate: float, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model = self.new_model()
        return model, training.adamw(model, rate)

    def fit(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, schedule: str, seed: int
    ) -> None:
        length = {"steps": self.steps, "batch_size": self.batch_size}
        training.train(model, optimizer, self.train, schedule=schedule, seed=seed, **length)

    def live_loss(
        self, rate: float, schedule: str, seed: int, examples: Sequence[Example]
    ) -> float:
        """Of a run that keeps no average."""
        model, optimizer = self.start(rate, seed)
        self.fit(model, optimizer, schedule, seed)
        return training.loss(model, examples)

    def settings(self, rate: float) -> dict[str, Any]:
        """What a cached result must have been computed with."""
        tokens = repr([example.tokens for example in (*self.train, *self.held_out)])
        digest = hashlib.sha256(tokens.encode()).hexdigest()[:16]
        return {"data": digest, "steps": self.steps, "batch_size": self.batch_size, "rate": rate}


@dataclass
class Cache:
    """Finished work on disk, so that the study can be stopped and continued."""

    folder: Path
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    """What each result that was asked for cost, whenever it was computed."""

    def get(self, name: str, settings: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """The result in `name`.json, computed first if it is missing or had other settings."""
        path = self.folder / f"{name}.json"
        if not path.exists() or json.loads(path.read_text())["settings"] != settings:
            print(f"Running {name}", file=sys.stderr)
            start = time.process_time()
            record = {"settings": settings, "result": compute()}
            record["cpu_seconds"] = time.process_time() - start
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".tmp")
            unfinished.write_text(json.dumps(record, indent=1) + "\n")
            unfinished.replace(path)
        record = json.loads(path.read_text())
        self.cpu_seconds[name] = record["cpu_seconds"]
        return record["result"]


def small_tasks(train: Path, test: Path, cache: Cache) -> list[Task]:
    problems = data.read_problems(train)
    texts = data.docstrings() + [question for question, _ in problems]
    tokenizer = data.train_tokenizer(texts)
    new_text_model = partial(_llama, data.VOCABULARY, hidden_size=128, num_hidden_layers=4)
    prose = data.windows(texts, tokenizer, data.WINDOW)
    text_model = _pretrained("prose", new_text_model, prose, cache, steps=2000, batch_size=2)
    lines = data.windows(texts, tokenizer, 64)
    gsm8k = (
        data.answered(problems, tokenizer),
        data.answered(data.read_problems(test), tokenizer)[:160],
    )

    # With the default initializer_range, a model this narrow learns two-digit sums too slowly.
    shape = {"hidden_size": 64, "num_hidden_layers": 3, "initializer_range": 0.08}
    new_sums_model = partial(_llama, len(data.SUM_ALPHABET), **shape)
    easy, hard = data.sums(100, 10_000), data.sums(1000, 40_000)
    sums_model = _pretrained("sums", new_sums_model, easy, cache, steps=1500, batch_size=32)

    def with_lora() -> nn.Module:
        return get_peft_model(
            text_model(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        )

    rates = (3e-4, 1e-3, 3e-3, 1e-2)
    return [
        Task("sums", sums_model, hard[2048:], hard[:2048], 800, 32, rates, sampled=True),
        Task("full fine-tune", text_model, *gsm8k, 200, 2, rates),
        Task("LoRA", with_lora, *gsm8k, 200, 2, (*rates[1:], 3e-2)),
        Task("from scratch", new_text_model, lines[512:], lines[:512], 2000, 4, rates[:3]),
    ]


def speeches_task(path: Path) -> Task:
    """From scratch, and so short that no example is seen twice, as in real pre-training."""
    train, held_out = data.read_speeches(path)
    tokenizer = data.train_tokenizer(train)
    new_model = partial(_llama, data.VOCABULARY, hidden_size=128, num_hidden_layers=4)
    examples, others = (data.windows(texts, tokenizer, 64) for texts in (train, held_out))
    return Task("speeches", new_model, examples, others[:512], 1500, 8, (1e-3, 3e-3, 1e-2))


def hub_task(name: str, train: Path, test: Path) -> Task:
    """A full fine-tune of a published model, at one rate: a search would cost too much."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    examples, held_out = (data.answered(data.read_problems(p), tokenizer) for p in (train, test))
    new_model = partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    return Task(Path(name).name, new_model, examples, held_out[:136], 100, 1, (1e-4,))


def best_rate(task: Task, cache: Cache) -> float:
    """The rate that gives a decaying run the lowest live loss, without regard to any average."""

    def cached_loss(rate: float) -> float:
        compute = partial(task.live_loss, rate, "decay", RATE_SEED, task.held_out)
        return cache.get(f"{task.name}/rate-{rate:g}", task.settings(rate), compute)

    return min(task.rates, key=cached_loss) if len(task.rates) > 1 else task.rates[0]


def _llama(vocab_size: int, hidden_size: int, **shape: Any) -> nn.Module:
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
        **shape,
    )
    return LlamaForCausalLM(config)


def _pretrained(
    name: str,
    new_model: Callable[[], nn.Module],
    examples: Sequence[Example],
    cache: Cache,
    *,
    steps: int,
    batch_size: int,
) -> Callable[[], nn.Module]:
    """Pre-trains a model once, and returns what loads a fresh copy of it."""
    task = Task(name, new_model, examples, [], steps, batch_size, [PRETRAINING_RATE])
    folder = cache.folder / "pretrained" / name

    def pretrain() -> dict[str, int]:
        model, optimizer = task.start(PRETRAINING_RATE, PRETRAINING_SEED)
        task.fit(model, optimizer, "decay", PRETRAINING_SEED)
        model.save_pretrained(folder)
        return {"parameters": model.num_parameters()}

    cache.get(f"pretrained/{name}", task.settings(PRETRAINING_RATE), pretrain)
    return partial(AutoModelForCausalLM.from_pretrained, folder)
