"""`scale-bema metrics check`."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.cli.main import main
from scale_bema.metrics.checks import Data, Series, run_check

DATA = {
    "train/loss": {str(step): float(step) for step in range(1, 21)},
    "eval/loss": {"10": 4, "20": 3, "30": 2, "40": 1},
    "lr": {str(step): 0.1 for step in range(1, 4)},
    "broken": {"1": 1, "2": math.nan, "3": 2},
    "blown": {"1": math.inf, "2": -math.inf},
    "[red]a<b": {"1": 1},
    "accuracy": 0.5,
}


@pytest.fixture
def check(tmp_path, capsys):
    def run(*expressions, content=None, name="metrics.json"):
        (tmp_path / name).write_bytes(json.dumps(DATA).encode() if content is None else content)
        status = main(["metrics", "check", str(tmp_path / name), *expressions])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ('data["train/loss"]["20"]', 20),
        ("data['train/loss'][3]", 3),
        ('data["accuracy"]', 0.5),
        ('min(data["train/loss"])', 1),
        ('max(data["train/loss"])', 20),
        ('mean(data["train/loss"])', 10.5),
        ('mean(data["train/loss"], 2, 5)', 3),
        ('mean(data["train/loss"], -2)', 19.5),
        ('mean(data["train/loss"], -6, -1)', 17),
        ('mean(data["train/loss"], range_end=3)', 1.5),
        ('mean(data["train/loss"], ignore_top_p=0.25)', 8),
        ('mean(data["train/loss"], ignore_top_p=0.01)', 10),
        ('mean(data["train/loss"], ignore_top_p=1)', 1),
        ('mean(data["eval/loss"], -11)', 1.5),
        ('mean(data["lr"])', 0.1),
        ('mean(data["broken"], 3)', 2),
        ('median(data["eval/loss"], 10, 40)', 3),
        ('ratio_above(data["train/loss"], 16)', 0.25),
        ('abs(data["eval/loss"]["40"] - data["eval/loss"]["10"]) / len(data["eval/loss"])', 0.75),
    ],
)
def test_values(check, expression, value):
    status, output = check(f"{expression} == {value}")
    assert status == 0
    assert output.splitlines()[2].split()[-1] == str(value)


@pytest.mark.parametrize(
    ("expression", "status"),
    [
        ('"3" in data["train/loss"]', 0),
        ('"21" in data["train/loss"]', 1),
        ('"2" in data["broken"] and "15" not in data["eval/loss"]', 0),
        ('"lr" in data and "nope" not in data', 0),
        ('"3" in data["nope"]', 2),
        ('"x" not in data["lr"]', 2),
        ('"1" in data["accuracy"]', 2),
        ('all_finite(data["train/loss"])', 0),
        ('all_finite(data["blown"])', 1),
        ('all_finite(data["broken"])', 1),
    ],
)
def test_conditions_that_compare_no_numbers(check, expression, status):
    assert check(expression)[0] == status


@given(
    st.dictionaries(st.integers(1, 30), st.floats(-9, 9), min_size=1),
    st.integers(-30, 30),
    st.integers(-30, 30),
)
def test_ranges_equal_slices_of_an_array_indexed_by_step(points, start, end):
    by_step = np.full(max(points) + 1, np.nan)
    by_step[list(points)] = list(points.values())
    window = by_step[start : end or None]
    window = window[~np.isnan(window)]
    for name, oracle in (("mean", np.mean), ("median", np.median)):
        outcome = run_check(
            f"{name}(data['x'], {start}, {end}) < 10", Data({"x": Series("x", points)})
        )
        if len(window):
            assert outcome.values == [pytest.approx(oracle(window), abs=1e-12)]
        else:
            assert outcome.status == "ERROR"


@pytest.mark.parametrize(
    "expression",
    [
        'max(data["broken"]) < 5',
        'min(data["broken"]) > 0',
        'median(data["broken"]) < 5',
        'mean(data["broken"], ignore_top_p=0.5) < 5',
        'ratio_above(data["broken"], 9) < 0.5',
        'data["broken"]["2"] != 0',
        'not data["broken"]["2"] > 5',
        '1 < 2 or max(data["broken"]) < 5',
        'mean(data["blown"]) != 0',
        "max(1, NaN, 2) < 5",
    ],
)
def test_nan_fails(check, expression):
    status, output = check(expression)
    assert status == 1 and "NaN" in output


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('mean(data["train/los"]) < 1', "Did you mean 'train/loss'"),
        ('1 < 2 or data["nope"]["1"] < 1', "no tag 'nope'"),
        ('data["train/loss"]["21"] < 1', "20 from 1 to 20"),
        ('mean(data["train/loss"], 30) < 1', "no step from 30"),
        ('mean(data["train/loss"], 1.5) < 1', "whole step numbers"),
        ('mean(data["train/loss"], ignore_top_p=5) < 1', "from 0 to 1"),
        ('mean(data["train/loss"], start=1) < 1', "unexpected keyword"),
        ('mean(data["train/loss"])', "compares something"),
        ('data["train/loss"] != 1', "whole series"),
        ('data["accuracy"]["1"] < 1', "no steps"),
        ("data[train/loss][1] < 1", "shell's quotes"),
        ("'a' * 5 < 'b'", "A number is needed"),
        ("", "not an expression"),
        ("1 <", "not an expression"),
        ("1 < 2; 2 < 1", "not an expression"),
        ("print(1) == 1", "The functions of a check"),
        ("data.keys == 1", "Attribute"),
        ("[x for x in data] == 1", "ListComp"),
        pytest.param("-" * 1500 + "1 < 2", "nested at most", id="deep"),
        pytest.param("1 + " * 999 + "1 < 2", "at most 2,000 characters", id="long"),
    ],
)
def test_mistakes(check, expression, message):
    status, output = check(expression)
    assert status == 2 and message in output


@pytest.mark.parametrize("expression", ["1 / 0 < 1", "9 ** 9 ** 9 ** 9 > 1", "(-1) ** 0.5 < 1"])
def test_arithmetic_without_a_value_fails(check, expression):
    assert check(expression)[0] == 1


def test_a_check_that_looks_like_a_flag_can_follow_two_hyphens(check):
    assert check("--", '-data["accuracy"]<0')[0] == 0


def test_all_checks_run_and_the_worst_decides(check):
    passing, failing = 'data["[red]a<b"]["1"] < 2', '5 < max(data["eval/loss"]) < 9'
    status, output = check(failing, "oops", passing)
    assert status == 2
    assert [line.split()[0] for line in output.splitlines()[2:5]] == ["FAIL", "ERROR", "PASS"]
    assert passing in output and "1 of 3 passed" in output
    assert check(failing, passing)[0] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(check, encoding):
    assert check('data["lr"]["1"] == 0.1', content=json.dumps(DATA).encode(encoding))[0] == 0


def test_null_is_nan(check):
    assert check('max(data["a"]) < 5', content=b'{"a": {"1": 1, "2": null}}')[0] == 1


def test_a_runs_jsonl(check):
    lines = b'{"step": 1, "attempt": 1, "a": 1}\n{"step": 2, "a": 3}'
    for content, status in ((lines, 0), (lines + b'\n{"step": 3, "a', 0), (b"oops\n" + lines, 2)):
        assert check('mean(data["a"]) == 2', content=content, name="metrics.JSONL")[0] == status
    assert "has no metrics" in check("1 < 2", content=b"", name="metrics.jsonl")[1]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"\xff\xfe\xff", b"[]", b'{"a": {"x": 1}}', b'{"a": {"1": "x"}}', b"[" * 10**5],
    ids=range(7),
)
def test_bad_files(check, content):
    status, output = check("1 < 2", content=content)
    assert status == 2 and "metrics.json" in output and output.count("\n") == 1
