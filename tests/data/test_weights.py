"""Weighted sources. tests/train/test_data.py trains on them."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data import DataConfig, Order, load_data
from scale_bema.data.order import Mixture, integer_ratio
from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.run_name import output_dir
from tests.data.helpers import BYTES, marked, write_jsonl

sources = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40)), min_size=1, max_size=6)
TWO = ["--data.train", "a,b=1.jsonl", "--data.train", "0.3 [c]: d.csv"]


def mixture(sizes, weights):
    return Mixture([Order(size, seed) for seed, size in enumerate(sizes)], weights)


def one_by_one(sizes, weights, count):
    """Sainte-Laguë's method, as seats are given out."""
    seats, taken = [0] * len(sizes), []
    for _ in range(count):
        source = max(range(len(sizes)), key=lambda s: Fraction(weights[s], 2 * seats[s] + 1))
        taken.append(sum(sizes[:source]) + Order(sizes[source], source).take(seats[source], 1)[0])
        seats[source] += 1
    return taken


def write_source(folder, name, count):
    rows = [{"prompt": name, "response": str(n)} for n in range(count)]
    return str(write_jsonl(folder / f"{name}.jsonl", rows))


@given(sources, st.integers(0, 100), st.integers(0, 30))
def test_any_stretch_is_what_counting_from_the_start_gives(sources, start, count):
    sizes, weights = zip(*sources, strict=True)
    expected = one_by_one(sizes, weights, start + count)[start:]
    assert mixture(sizes, weights).take(start, count) == expected


@given(sources, st.integers(0, 10**18))
def test_the_shares_are_exact_however_long_the_run(sources, rounds):
    _, weights = zip(*sources, strict=True)
    taken = mixture([1] * len(weights), weights).take(rounds * sum(weights), sum(weights))
    assert Counter(taken) == dict(enumerate(weights))


def test_weights_are_taken_as_they_are_written():
    assert integer_ratio([0.7, 0.3]) == integer_ratio([70.0, 30.0]) == [7, 3]
    assert mixture([1, 1], integer_ratio([1e-300, 1e300])).take(10**12, 3) == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_each_source_gives_its_share_and_all_its_examples_but_the_held_out_ones(tmp_path):
    train = [write_source(tmp_path, name, size) for name, size in (("a", 30), ("b", 90))]
    config = DataConfig(train=train, weights="3,1", cache_dir=str(tmp_path / "cache"))
    data, pooled = (load_data(replace(config, weights=w), BYTES) for w in ("3,1", None))
    assert pooled.order(5).take(0, 200) == Order(114, 5).take(0, 200)
    assert len(list(tmp_path.glob("cache/*/train-*"))) == 1

    taken = [marked(data.train[index]) for index in data.order(5).take(0, 400)]
    held_out = [marked(example) for example in data.eval]
    for name, size, share in (("a", 30, 300), ("b", 90, 100)):
        counts = Counter(text for text in taken if text[0] == name)
        size -= sum(text[0] == name for text in held_out)
        assert (counts.total(), len(counts)) == (share, size) and not counts.keys() & held_out
        assert max(counts.values()) - min(counts.values()) <= 1
        note = f"{share // 4}% of the examples, so an epoch goes {114 * share / 400 / size:.2f} "
        assert f"{name}.jsonl gives {note}times through its {size}." in "\n".join(data.notes)


def test_a_source_that_is_all_held_out_is_refused(tmp_path):
    train = [write_source(tmp_path, name, 1) for name in "ab"]
    with pytest.raises(InputError, match=r"All examples of .*jsonl are held out"):
        load_data(DataConfig(train=train, weights=[1, 1]), BYTES)


def test_each_spelling_names_the_same_run_and_leaves_paths_alone(tmp_path):
    spellings = [["--data.weights", text] for text in ("3,1", "3, 1", "[3, 1]", "3.0 1e0")]
    for number, text in enumerate(("[3, 1]", "3,1")):
        (tmp_path / f"{number}.yaml").write_text(f"data:\n  train: [x, y]\n  weights: {text}")
        spellings.append(["--config", str(tmp_path / f"{number}.yaml")])
    configs = [parse_config([*TWO, *flags]) for flags in spellings]
    assert all((c.data.train, c.data.weights) == (TWO[1::2], [3, 1]) for c in configs)
    (folder,) = set(map(output_dir, configs))
    assert folder != output_dir(parse_config(TWO))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        *((text, "numbers above 0") for text in ("1,0", "1,-1", "nan,1", "1e999,1", "7%,3%", "")),
        ("1", r"2 source\(s\), but data.weights has 1 "),
        ("0,7;0,3", "numbers above 0"),
        ("1,2,3", "has 3 number"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        parse_config([*TWO, "--data.weights", weights])
