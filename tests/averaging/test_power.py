"""The power average, alone and as the companion of another."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema import BEMA, BEMAConfig
from scale_bema.engines.dispatch import adapter_for
from scale_bema.errors import CheckpointError, InputError
from tests import oracle
from tests.averaging.scripted import read, scripted

WALK = np.random.default_rng(0).normal(size=(700, 3)).cumsum(0).astype(np.float32) / 10
PAST = [{"w": row} for row in WALK]


def with_companion(step=0, keep_power=True, **settings):
    model, optimizer, bema = scripted(WALK[step])
    bema.detach()
    config = BEMAConfig(update_freq=2, **settings)
    return model, optimizer, BEMA(adapter_for(model, optimizer), config, keep_power=keep_power)


def walk(optimizer, start, end):
    for row in WALK[start + 1 : end + 1]:
        optimizer.step([row])


@pytest.mark.parametrize(("gamma", "update_after"), [(17, 0), (0, 0), (6.94, 33)])
def test_every_read_of_a_long_run_equals_the_oracle(gamma, update_after):
    settings = {"method": "power", "gamma": gamma, "update_after": update_after}
    model, optimizer, bema = scripted(WALK[0], **settings)
    for step in range(1, len(WALK)):
        optimizer.step([WALK[step]])
        if step > update_after and (step < 40 or step % 7 == 0):
            expected = oracle.average(PAST[: step + 1], **settings)["w"]
            np.testing.assert_allclose(read(model, bema)[0], expected, rtol=0, atol=3e-6)
    assert bema.state_bytes == 4 * 3


def test_it_stays_near_the_average_of_every_step():
    model, optimizer, bema = scripted(WALK[0], method="power", gamma=7)
    walk(optimizer, 0, 699)
    every = np.average(WALK, axis=0, weights=np.arange(700.0) ** 7)
    assert np.abs(read(model, bema)[0].numpy() - every).max() < 0.1 * np.abs(WALK[-1] - every).max()


@given(
    steps=st.sampled_from([1, 5, 200, 201, 302]),
    shrink=st.floats(-0.5, 1),
    method=st.sampled_from(["bema", "ouema"]),
)
def test_a_companion_shrinks_towards_theta0_and_leaves_the_main_average_alone(
    steps, shrink, method
):
    model, optimizer, bema = with_companion(gamma=3, method=method)
    walk(optimizer, 0, steps)
    expected = oracle.power(PAST[: steps + 1], 3, shrink)["w"]
    np.testing.assert_allclose(read(model, bema, "power", shrink=shrink)[0], expected, atol=3e-6)
    if steps > 1:
        expected = oracle.average(PAST[: steps + 1], update_freq=2, method=method)["w"]
        np.testing.assert_allclose(read(model, bema)[0], expected, atol=1e-5)
    assert bema.state_bytes == 12 * 3


def test_a_resume_between_two_updates_is_exact_and_update_freq_does_not_apply(tmp_path):
    model, optimizer, bema = scripted(WALK[0], method="power")
    walk(optimizer, 0, 401)
    bema.save(tmp_path)
    walk(optimizer, 401, 450)
    resumed, optimizer, again = scripted(WALK[401], method="power", update_freq=7)
    again.load(tmp_path)
    walk(optimizer, 401, 450)
    assert torch.equal(read(resumed, again)[0], read(model, bema)[0])
    with pytest.raises(CheckpointError, match=r"gamma was .* and is now 2"):
        scripted(WALK[401], method="power", gamma=2)[2].load(tmp_path)


def test_a_companion_may_be_dropped_and_started_again_at_a_resume(tmp_path):
    for start, keep_power in ((0, True), (4, False), (8, True), (12, True)):
        model, optimizer, bema = with_companion(start, keep_power, gamma=1)
        if start:
            bema.load(tmp_path)
        walk(optimizer, start, start + 4)
        bema.save(tmp_path)
    for weights, expected in [
        ("power", oracle.power(PAST[8:17], 1)),
        ("bema", oracle.average(PAST[:17], update_freq=2)),
    ]:
        np.testing.assert_allclose(read(model, bema, weights)[0], expected["w"], atol=1e-6)


def test_a_companion_with_another_gamma_starts_again(tmp_path):
    _, optimizer, bema = with_companion(gamma=5)
    walk(optimizer, 0, 8)
    bema.save(tmp_path)
    model, optimizer, bema = with_companion(8, gamma=1)
    with pytest.warns(UserWarning, match="gamma=5, not 1, so it starts again"):
        bema.load(tmp_path)
    walk(optimizer, 8, 12)
    expected = oracle.power(PAST[8:13], 1)["w"]
    np.testing.assert_allclose(read(model, bema, "power")[0], expected, atol=1e-6)


@pytest.mark.parametrize("optimum", [-0.2, 0, 0.04, 0.2, 0.6])
def test_tuning_finds_the_shrink_within_twelve_evaluations(optimum, tmp_path):
    model, optimizer, bema = with_companion(gamma=3)
    walk(optimizer, 0, 60)
    target = torch.from_numpy(oracle.power(PAST[:61], 3, optimum)["w"])
    tuning = bema.tune(lambda: (model[0] - target).square().sum().item())
    assert tuning.best.weights == "power" and len(tuning.trials) <= 12
    assert (tuning.best.shrink or 0) == pytest.approx(optimum, abs=0.01)
    bema.export(tmp_path, tuning.best)
    record = json.loads((tmp_path / "scale_bema.json").read_text())
    assert (record["weights"], record.get("shrink")) == ("power", tuning.best.shrink)
    assert record["bema"]["gamma"] == 3


@pytest.mark.parametrize(
    ("method", "choice", "message"),
    [
        ("power", {"shrink": 0.1}, "shrink needs θ₀"),
        ("power", {"alpha": 0.1}, 'Only method "bema" takes alpha'),
        ("power", {"weights": "ema"}, "not 'ema'"),
        ("power", {"shrink": float("nan")}, "shrink must be finite"),
        ("bema", {"shrink": 0.1}, 'Only method "power" takes shrink'),
        ("bema", {"weights": "power"}, "keeps no power average"),
    ],
)
def test_what_cannot_be_read_is_named(method, choice, message):
    model, _, bema = scripted([1.0], method=method)
    with pytest.raises(InputError, match=message):
        read(model, bema, **choice)
