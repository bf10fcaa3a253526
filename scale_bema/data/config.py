"""The settings under `data`."""

import math
from contextlib import suppress
from dataclasses import dataclass

from scale_bema.errors import InputError

KEY_SETTINGS = ("prompt_key", "response_key", "messages_key", "text_key")


@dataclass(frozen=True)
class DataConfig:
    """What to train and evaluate on."""

    train: str | list[str] | None = None
    """A JSON Lines, JSON, CSV, Parquet or text file, a glob, a dataset folder, or a hub dataset
    such as `openai/gsm8k,subset=main,split=train`. Repeat the flag, or give a list, to read
    several. Without it, Python's help topics are used."""

    eval: str | list[str] | None = None
    """Held-out data, in the same forms. Without it, a small part of `train` is held out."""

    prompt_key: str | None = None
    """The key or column of the prompt. Usual names, such as `question`, are found without it."""

    response_key: str | None = None
    """The key or column of the response, on which the loss falls."""

    messages_key: str | None = None
    """The key or column of a conversation. The loss falls on the assistant's turns."""

    text_key: str | None = None
    """The key or column of plain text. The loss falls on all of it."""

    encoding: str | None = None
    """The encoding of the text files, such as `cp1252` or `utf-16`. By default UTF-8."""

    max_length: int | None = None
    """Cut rows to this many tokens. Without it, a row that is longer than the model's positions
    stops the run. Plain text is split instead, in both cases."""

    max_eval_examples: int | None = None
    """Evaluate on only this many held-out examples, the first ones."""

    cache: bool = True
    """Keep the tokens on disk, so that the next launch on the same data starts at once."""

    cache_dir: str | None = None
    """Where to keep them. By default `$SCALE_BEMA_CACHE_DIR`, or else `~/.cache/scale_bema`.
    Machines that share it share the work."""

    weights: str | list[float] | None = None
    """The share of the examples that each source of `train` gives, such as `0.7,0.3` or `7,3`.
    Without it the sources are pooled, so that a share follows its source's size."""

    def __post_init__(self) -> None:
        for name in ("train", "eval", *KEY_SETTINGS, "encoding", "cache_dir"):
            value = getattr(self, name)
            texts = value if name in ("train", "eval") and isinstance(value, list) else [value]
            if value is not None and not (texts and all(map(_is_text, texts))):
                raise InputError(f"data.{name} must be a non-empty string, not {value!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"data.encoding is {self.encoding!r:.80}, which is no text encoding. Usual ones "
                "are utf-8, utf-16 and cp1252."
            ) from None
        for name, least in (("max_length", 2), ("max_eval_examples", 1)):
            count = getattr(self, name)
            is_integer = isinstance(count, int) and not isinstance(count, bool)
            if count is not None and not (is_integer and count >= least):
                raise InputError(
                    f"data.{name} must be a whole number of at least {least}, not {count!r}."
                )
        if self.weights is not None:  # Normalised, so that spelling cannot change a run's name.
            weights = _parse_weights(self.weights, len(self.sources()["train"]) or 1)
            object.__setattr__(self, "weights", weights)
        pair = "prompt_key" if self.prompt_key else "response_key"
        given = [f"data.{key}" for key in (pair, "messages_key", "text_key") if getattr(self, key)]
        if len(given) > 1:
            raise InputError(
                f"{' and '.join(given)} describe different kinds of row. Give only one kind."
            )
        if given and self.train is None and self.eval is None:
            raise InputError(f"{given[0]} is set, but data.train names no data to read it from.")
        if self.prompt_key and self.prompt_key == self.response_key:
            raise InputError(
                f"data.prompt_key and data.response_key are both {self.prompt_key!r}. "
                "To train on one column, give it as data.text_key."
            )

    @property
    def uses_cache(self) -> bool:
        """False for the embedded text, which is too short to gain from the cache."""
        return self.cache and self.train is not None

    def sources(self) -> dict[str, list[str]]:
        """The sources of "train" and, if it is set, of "eval". The embedded text has none."""
        given = {"train": self.train or []} | ({"eval": self.eval} if self.eval else {})
        return {role: [*s] if isinstance(s, list) else [s] for role, s in given.items()}


def _parse_weights(given: object, sources: int) -> list[float]:
    words = given if isinstance(given, list) else str(given).strip("[]").replace(",", " ").split()
    weights = []
    with suppress(ValueError):
        weights = [float(str(word)) for word in words]
    if not (weights and all(0 < weight < math.inf for weight in weights)):
        raise InputError(
            f"data.weights must be numbers above 0, such as 0.7,0.3, not {given!r:.80}."
        )
    if len(weights) != sources:
        raise InputError(
            f"data.train has {sources} source(s), but data.weights has {len(weights)} number(s): "
            f"{given!r:.80}. Give one for each, as in --data.train A --data.train B "
            "--data.weights 0.7,0.3."
        )
    return weights


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
