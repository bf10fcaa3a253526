"""Further fields follow their rows. The oracle is a list of dicts of plain lists."""

import copy
import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import Annotated, Any, Optional

import numpy as np
import pytest
import torch
from jaxtyping import Bool, Float, Float64, Int64, Shaped, UInt8
from torch import Tensor

from scale_bema.batches import Example, GlobalBatch, MicroBatch, RankBatch, RLBatch
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout

PAD = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Mine(GlobalBatch):
    gains: Annotated[Float[Tensor, "batch response_len"], "aligned with the response"]
    labels: Int64[Tensor, "batch seq_len"] = field(metadata={"pad": -100})
    routes: Optional[UInt8[Tensor, "batch seq_len 2"]] = None  # noqa: UP045
    score64: Annotated[Float64[Tensor, " batch"], "one for each row"] | None = None
    done: None | Bool[Tensor, " batch"] = None  # noqa: RUF036
    unset: Shaped[Tensor, "batch _"] | None = None
    names: tuple[str, ...] = ()
    images: Sequence[Float[Tensor, "patches 1"]] | None = None
    scale: Float[Tensor, ""] | None = None
    step: int = 0
    info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self):
        super().__post_init__()
        if self.step < 0:
            raise ValueError("my own check")

    def total_gain(self):
        return self.gains.sum().item()


def random_rows(rng, count):
    rows = []
    for _ in range(count):
        prompt, response = rng.randint(1, 6), rng.randint(1, 6)
        rows.append(
            {
                "tokens": [rng.randint(0, PAD) for _ in range(prompt + response)],
                "prompt_len": prompt,
                "gains": [rng.randint(1, 99) / 4 for _ in range(response)],
                "labels": [rng.randint(0, 99) for _ in range(prompt + response)],
                "routes": [[rng.randint(1, 255), 7] for _ in range(prompt + response)],
                "score64": rng.random(),
                "done": rng.random() < 0.5,
                "names": f"row {rng.random()}",
                "images": [[float(rng.randint(0, 9))] for _ in range(rng.randint(1, 3))],
            }
        )
    return rows


def collate(rows, **changes):
    given = {name: [row[name] for row in rows] for name in PER_ROW}
    given["images"] = [torch.tensor(image) for image in given["images"]]
    given |= {"scale": torch.tensor(0.5), "step": 7, "info": {"kl": [np.nan, torch.ones(2)]}}
    examples = [Example(row["tokens"], row["prompt_len"]) for row in rows]
    return Mine.collate(examples, PAD, **given | changes)


PER_ROW = ["gains", "labels", "routes", "score64", "done", "names", "images"]
FILLER = {"tokens": [PAD, PAD], "prompt_len": 2, "gains": [], "labels": [-100, -100]} | {
    "routes": [[0, 0], [0, 0]],
    "score64": 0.0,
    "done": False,
    "names": None,
    "images": None,
}


def read(batch):
    """The batch as the oracle's rows. All that lies past a row's end must be padding."""
    assert (batch.step, batch.scale, batch.unset, list(batch.info)) == (7, 0.5, None, ["kl"])
    assert (batch.routes.dtype, batch.done.dtype) == (torch.uint8, torch.bool)
    rows = []
    for index in range(len(batch.tokens)):
        row = {name: getattr(batch, name)[index] for name in ["tokens", "prompt_len", *PER_ROW]}
        row = {name: v.tolist() if isinstance(v, Tensor) else v for name, v in row.items()}
        length = sum(batch.attention_mask[index].tolist())
        for name, padding in {"tokens": PAD, "labels": -100, "routes": [0, 0], "gains": 0}.items():
            end = length - row["prompt_len"] if name == "gains" else length
            assert all(value == padding for value in row[name][end:])
            row[name] = row[name][:end]
        rows.append(row)
    return rows


@pytest.fixture
def batch():
    return collate(random_rows(random.Random(0), 3))


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_row_operations_matches_lists(seed):
    rng = random.Random(seed)
    rows = random_rows(rng, rng.randint(1, 6))
    batch = collate(rows)
    for operation in rng.choices(["slice", "pick", "chunk", "join", "fill", "send"], k=10):
        if operation == "slice":
            part = slice(rng.randint(-1, 1), None, rng.randint(1, 2))
            batch, rows = batch[part], rows[part]
        elif operation == "pick" and rows:
            picks = rng.choices(range(len(rows)), k=4)
            batch, rows = batch[picks], [rows[pick] for pick in picks]
        elif operation == "chunk":
            chunks = batch.chunk(rng.randint(1, 5))
            assert [row for chunk in chunks for row in read(chunk)] == rows
            batch = GlobalBatch.concatenate(chunks)
        elif operation == "join":
            more = random_rows(rng, rng.randint(0, 3))
            batch, rows = Mine.concatenate([collate(more), batch]), more + rows
        elif operation == "fill":
            batch, rows = batch.pad_rows(len(rows) + 2), [*rows, FILLER, FILLER]
        elif operation == "send":
            batch = pickle.loads(pickle.dumps(batch.to("cpu")))
        assert type(batch) is Mine and read(batch) == rows


@pytest.mark.parametrize("seed", range(12))
def test_every_row_reaches_one_micro_batch_with_all_its_fields(seed):
    rng = random.Random(seed)
    rows = random_rows(rng, rng.randint(1, 9))
    data, context, size = rng.randint(1, 4), rng.randint(1, 2), rng.randint(1, 3)
    layout, batch, micros = Layout(data * context, context=context), collate(rows), []
    for rank in range(data):
        share = batch.share(layout, rank, size)
        assert isinstance(share, RankBatch)
        micros += share.micro_batches(size, layout, same_width=seed % 2)
    assert all(isinstance(micro, MicroBatch) for micro in micros)
    assert sum(micro.total_gain() for micro in micros) == sum(sum(row["gains"]) for row in rows)
    joined = GlobalBatch.concatenate(micros)
    assert type(joined) is Mine and type(MicroBatch.concatenate(micros)) is type(micros[0])
    assert read(joined[joined.is_filler]) == [FILLER] * (len(joined) - len(rows))
    real = read(joined[~joined.is_filler])
    assert sorted(real, key=str) == sorted(([{k: r[k] for k in real[0]} for r in rows]), key=str)


def micro_of(batch):
    return batch.share(Layout(1), 0, len(batch)).micro_batches(len(batch), Layout(1))[0]


def test_a_micro_batch_is_checked_copied_and_moved_as_its_global_batch_is(batch):
    micro = micro_of(batch)
    with pytest.raises(InputError, match=r"MineMicroBatch.gains: expected shape \[batch=3, resp"):
        replace(micro, gains=micro.gains[:2])
    with pytest.raises(ValueError, match="my own check"):
        replace(micro, step=-1)
    for twin in (copy.deepcopy(micro), pickle.loads(pickle.dumps(micro))):
        assert type(twin) is type(micro) and read(twin) == read(micro)
    moved = micro.to("meta")
    assert {t.device.type for t in (moved.gains, moved.scale, *moved.images)} == {"meta"}
    assert (moved.names, moved.score64.dtype) == (micro.names, torch.float64)


def test_gradients_reach_a_field_through_a_share(batch):
    gains = batch.gains.clone().requires_grad_()
    micro = micro_of(replace(batch, gains=gains))
    (micro.gains * micro.loss_mask).sum().backward()
    assert torch.equal(gains.grad, batch.loss_mask)


def test_a_field_that_is_set_to_none_does_not_go_back_to_its_default(batch):
    micro = micro_of(replace(batch, info=None))
    assert micro.info is None and Mine.concatenate([micro, micro]).info is None


def test_every_field_of_the_shipped_batch_reaches_a_micro_batch():
    per_token = "token_rewards advantages returns values old_log_probs ref_log_probs kl"
    names = [*per_token.split(), "rollout_log_probs"]
    given = {name: [[n], [n + 10, n + 20]] for n, name in enumerate(names)}
    given |= {"rewards": [0, 1], "uids": ["a", "b"], "metadata": {"step": 3}}
    given |= {"expert_indices": [[[[1]], [[2]]], [[[3]], [[4]], [[5]]]]}
    given |= {name: [None, torch.ones(1, 3)] for name in ("pixel_values", "image_grid_thw")}
    assert len(given) == len(fields(RLBatch)) - len(fields(GlobalBatch))
    micro = micro_of(RLBatch.collate([Example([1, 2], 1), Example([3, 4, 5], 1)], PAD, **given))
    for n, name in enumerate(names):
        assert getattr(micro, name).tolist() == [[n + 10, n + 20], [n, 0]]
    assert micro.expert_indices.flatten(1).tolist() == [[3, 4, 5], [1, 2, 0]]
    assert (micro.rewards.tolist(), micro.uids, micro.metadata) == ([1, 0], ["b", "a"], {"step": 3})
    assert micro.pixel_values[1] is micro.image_grid_thw[1] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gains": None}, "Mine.gains: expected a tensor, got NoneType"),
        ({"gains": torch.zeros(3, 99)}, r"Mine.gains: expected shape \[batch=3, response_len="),
        ({"gains": [[1.0] * 7] * 3}, r"Mine.gains: expected shape \[response_len=\d\] in row 0"),
        ({"score64": torch.zeros(3)}, "expected dtype float64, got float32"),
        ({"score64": [1.0]}, "expected batch=3 rows, got 1"),
        ({"score64": [1.0, None, 2.0]}, "row 1 is not an array of numbers"),
        ({"done": [0, 1, 2]}, "row 2 has a value that dtype bool cannot hold"),
        ({"unset": torch.zeros(3, 1, device="meta")}, "expected one device"),
        ({"names": ["a"]}, "Mine.names: expected a list with an item for each of batch=3 rows"),
        ({"names": "abc"}, "rows, got str"),
        ({"images": [torch.zeros(4, 2)] * 3}, r"Mine.images: expected shape \[patches, 1\]"),
        ({"gain": 1}, "no further field 'gain'. Did you mean gains"),
    ],
)
def test_a_wrong_value_is_named(change, message):
    with pytest.raises(InputError, match=message):
        collate(random_rows(random.Random(0), 3), **change)


@pytest.mark.parametrize(
    ("name", "hint", "message"),
    [
        ("x", Tensor, "Odd.x: declare a tensor with batch as its first dimension"),
        ("x", np.ndarray | None, "declare a tensor"),
        ("x", dict[str, Tensor], "declare a tensor"),
        ("x", Float[Tensor, "batch_size seq_len"] | None, "declare a tensor"),
        ("x", Float[Tensor, "batch batch"] | None, "declare a tensor"),
        ("x", Float[Tensor, "batch seq_len-1"] | None, "a name, a number or _, not 'seq_len-1'"),
        ("x", Float[Tensor, "batch ..."] | None, "a name, a number or _"),
        ("targets", Int64[Tensor, "batch seq_len"] | None, "a MicroBatch uses this name"),
        ("response_len", Int64[Tensor, " batch"] | None, "every batch uses this name"),
    ],
)
def test_a_field_that_could_not_follow_its_rows_is_refused(name, hint, message):
    with pytest.raises(InputError, match=message):
        odd = make_dataclass("Odd", [(name, hint, None)], bases=(GlobalBatch,), frozen=True)
        micro_of(odd.collate([Example([1, 2], 1)], PAD))


def test_joining_never_drops_or_invents_a_value(batch):
    plain = GlobalBatch.collate([Example([1, 2], 1)], PAD)
    wide, narrow = (replace(batch, unset=torch.zeros(3, width)) for width in (2, 1))
    for kind, batches, message in [
        (Mine, [batch, replace(batch, done=None)], "Mine.done is None in only some"),
        (Mine, [batch, replace(batch, step=8)], "Mine.step holds for a whole batch, and differs"),
        (Mine, [wide, narrow], r"Mine.unset: cannot join rows of shape \[1\] on cpu and \[2\]"),
        (Mine, [plain, batch], "Mine.gains is None in only some"),
        (GlobalBatch, [plain, batch], "different fields cannot be joined: GlobalBatch and Mine"),
        (RLBatch, [batch], "RLBatch cannot hold Mine.done"),
    ]:
        with pytest.raises(InputError, match=message):
            kind.concatenate(batches)
    assert RLBatch.concatenate([plain]).metadata == {}
