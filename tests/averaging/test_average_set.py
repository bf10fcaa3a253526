"""Other methods, several averages in one run, and reading them at any α."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema import BEMAConfig
from scale_bema.averaging.average_set import AverageSet
from scale_bema.errors import CheckpointError, InputError
from tests import oracle
from tests.averaging.scripted import read, scripted
from tests.contract.suite import exported

pytestmark = pytest.mark.filterwarnings("ignore:BEMA has made no update")

SETTINGS = st.fixed_dictionaries(
    {
        "method": st.sampled_from(["bema", "ema", "ouema", "dema", "power"]),
        "gamma": st.floats(0, 30),
        "update_freq": st.integers(1, 4),
        "bias_power": st.floats(0.2, 1),
        "decay": st.none() | st.floats(0, 0.999),
    }
)


@given(
    averages=st.lists(SETTINGS, min_size=1, max_size=4),
    update_after=st.integers(0, 2),
    offload=st.sampled_from([None, "theta0", "all"]),
    alpha=st.floats(-2, 2),
)
def test_each_average_equals_the_oracle_as_if_it_were_alone(averages, update_after, offload, alpha):
    values = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    main, *others = (settings | {"update_after": update_after} for settings in averages)
    named = {f"n{number}": settings for number, settings in enumerate(others)}
    extra = {name: BEMAConfig(**settings) for name, settings in named.items()}
    model, optimizer, bema = scripted(values[0], extra=extra, offload=offload, **main)
    for row in values[1:]:
        optimizer.step([row])
    past = [{"w": row} for row in values]
    for name, settings in {None: main, **named}.items():
        for given_alpha in (None, alpha) if settings["method"] == "bema" else (None,):
            expected = oracle.average(past, alpha=given_alpha, **settings)["w"]
            actual = read(model, bema, average=name, alpha=given_alpha)[0]
            np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("methods", "bytes_per_element"),
    [("bema", 8), ("ema", 4), ("ouema", 8), ("dema", 8), ("bema bema bema", 16), ("ema ouema", 12)],
)
def test_theta0_is_kept_once_and_only_if_needed(methods, bytes_per_element):
    main, *others = methods.split()
    extra = {str(number): BEMAConfig(method=method) for number, method in enumerate(others)}
    assert (
        scripted(torch.ones(10), extra=extra, method=main)[2].state_bytes == 10 * bytes_per_element
    )


def test_an_extra_average_of_the_default_method_is_the_one_that_its_settings_shape():
    extra = {"slow": BEMAConfig(update_freq=2), "wide": BEMAConfig(gamma=1)}
    model, optimizer, bema = scripted([0.0], extra=extra)
    past = [{"w": [value]} for value in (0.0, 3.0, 1.0, 8.0)]
    for step in past[1:]:
        optimizer.step([step["w"]])
    for name, expected in [
        ("slow", oracle.average(past, update_freq=2)),
        ("wide", oracle.power(past, 1)),
    ]:
        assert read(model, bema, average=name)[0].item() == pytest.approx(expected["w"].item())
    assert bema.state_bytes == 12 + 4 + 4


def test_an_export_says_which_weights_it_holds(tmp_path):
    extra = {"still": BEMAConfig(update_freq=1, method="dema", decay=0.5), "late": BEMAConfig()}
    _, optimizer, bema = scripted([0.0], extra=extra, update_freq=1, decay=0.75)
    optimizer.step([[8.0]])
    for choice, value, described in [
        ({"alpha": -0.5}, -2, {"weights": "standard", "alpha": -0.5, "average": None}),
        ({"average": "still"}, 6, {"weights": "dema", "average": "still"}),
        ({"average": "still", "weights": "ema"}, 4, {"weights": "ema"}),
        ({"average": "late"}, 8, {"weights": "live"}),
    ]:
        bema.export(tmp_path / "out", **choice)
        assert exported(tmp_path / "out")["0"].item() == value
        record = json.loads((tmp_path / "out/scale_bema.json").read_text())
        assert record.items() >= described.items()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "extra was ['slow'] and is now []"),
        ({"slow": BEMAConfig(update_freq=3)}, "extra.slow.update_freq was 2 and is now 3"),
    ],
)
def test_a_load_names_a_changed_extra_average(extra, message, tmp_path):
    scripted([1.0], extra={"slow": BEMAConfig(update_freq=2)})[2].save(tmp_path / "state")
    with pytest.raises(CheckpointError) as error:
        scripted([1.0], extra=extra)[2].load(tmp_path / "state")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "swa"}, "not 'swa'"),
        ({"decay": 1}, "decay must be below 1"),
        ({"decay": float("nan")}, "decay must be a finite number"),
        ({"decay": 0.9, "ema_power": 0.5}, "schedule that ema_power shapes"),
        ({"decay": 0.9, "ema_power": 0.3}, "schedule that ema_power shapes"),
        ({"method": "ouema", "bias_power": 0}, "divides by 1 − α"),
        ({"offload": "cpu"}, "offload is None"),
        ({"extra": [BEMAConfig()]}, "maps names to settings"),
        ({"extra": {"a/b": BEMAConfig()}}, "unlike 'a/b'"),
        ({"extra": {"late": BEMAConfig(update_after=5)}}, "late needs the main one's update_after"),
        ({"extra": {str(n): BEMAConfig() for n in range(32)}}, "at most 32"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        scripted([1.0], **settings)


@pytest.mark.parametrize(
    ("method", "choice", "message"),
    [
        ("bema", {"average": "slow"}, "no average named 'slow'"),
        ("bema", {"alpha": float("inf")}, "alpha must be finite"),
        ("bema", {"alpha": "0.3"}, "alpha must be a number"),
        ("bema", {"weights": "live", "alpha": 0.3}, "'live' weights do not take alpha"),
        ("bema", {"weights": "dema"}, "not 'dema'"),
        ("ouema", {"weights": "ema"}, "not 'ema'"),
        ("ema", {"alpha": 0.3}, "do not take alpha"),
    ],
)
def test_weights_that_the_run_does_not_hold_are_named(method, choice, message):
    model, _, bema = scripted([1.0], method=method)
    with pytest.raises(InputError, match=message):
        read(model, bema, **choice)


def test_a_setting_counts_as_given_even_at_its_default():
    given, left_out = BEMAConfig(gamma=17), BEMAConfig()
    extra = {"a": given, "b": pickle.loads(pickle.dumps(given)), "c": replace(left_out, lag=3)}
    methods = [config.method for config in AverageSet(left_out, extra).extra.values()]
    assert methods == ["power", "power", "bema"]
    saved = AverageSet.from_json({"ema_power": 0.4, "extra": {"a": {"decay": 0.9}}})
    assert AverageSet.from_json(saved.as_json()) == saved
