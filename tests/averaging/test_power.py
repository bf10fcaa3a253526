"""The power average, alone and as the untuned read of the default method."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.errors import CheckpointError, InputError
from tests import oracle
from tests.averaging.scripted import read, scripted

WALK = np.random.default_rng(0).normal(size=(700, 3)).cumsum(0).astype(np.float32) / 10
PAST = [{"w": row} for row in WALK]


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


@pytest.mark.slow
@given(steps=st.sampled_from([1, 5, 200, 201, 302]), shrink=st.floats(-0.5, 1))
def test_by_default_it_is_the_read_and_standard_bema_comes_by_name(steps, shrink):
    model, optimizer, bema = scripted(WALK[0], update_freq=2, gamma=3)
    walk(optimizer, 0, steps)
    past = PAST[: steps + 1]
    np.testing.assert_allclose(read(model, bema)[0], oracle.power(past, 3)["w"], atol=3e-6)
    expected = oracle.power(past, 3, shrink)["w"]
    np.testing.assert_allclose(read(model, bema, shrink=shrink)[0], expected, atol=3e-6)
    if steps > 1:
        expected = oracle.average(past, update_freq=2)["w"]
        np.testing.assert_allclose(read(model, bema, "standard")[0], expected, atol=1e-5)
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


def test_a_state_of_standard_bema_goes_on_under_auto_and_the_power_average_starts_there(tmp_path):
    for start, method in ((0, "auto"), (4, "bema"), (8, "auto"), (12, "auto")):
        model, optimizer, bema = scripted(WALK[start], update_freq=2, method=method, gamma=1)
        if start:
            bema.load(tmp_path)
        walk(optimizer, start, start + 4)
        bema.save(tmp_path)
    for weights, expected in [
        ("bema", oracle.power(PAST[8:17], 1)),
        ("standard", oracle.average(PAST[:17], update_freq=2)),
    ]:
        np.testing.assert_allclose(read(model, bema, weights)[0], expected["w"], atol=1e-6)


@pytest.mark.parametrize(
    ("method", "choice", "message"),
    [
        ("power", {"shrink": 0.1}, "shrink needs θ₀"),
        ("power", {"alpha": 0.1}, "do not take alpha"),
        ("power", {"weights": "ema"}, "not 'ema'"),
        ("power", {"shrink": float("nan")}, "shrink must be finite"),
        ("bema", {"shrink": 0.1}, "do not take shrink"),
        ("bema", {"weights": "power"}, "not 'power'"),
        ("auto", {"alpha": 0.1, "shrink": 0.1}, "do not take alpha and shrink"),
        ("auto", {"weights": "power", "alpha": 0.1}, "do not take alpha"),
    ],
)
def test_what_cannot_be_read_is_named(method, choice, message):
    model, _, bema = scripted([1.0], method=method)
    with pytest.raises(InputError, match=message):
        read(model, bema, **choice)
