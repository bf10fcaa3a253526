"""The methods that need no θ₀: power, mean and wsm."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scale_bema.cli.main import main
from tests.posthoc.folders import (
    assert_close,
    average,
    command,
    expected,
    random_run,
    record,
    refusal,
    weights,
    write,
)


def power_oracle(thetas, steps, gamma, start=0):
    """Each checkpoint weighs the integral of τ^γ since the one before it."""
    ages = np.array([start, *steps], dtype=np.float64) - start
    return np.average(thetas, axis=0, weights=np.diff(ages ** (gamma + 1)))


def decay_oracle(thetas, steps, decay):
    """Runs the window again, with each movement scaled by the decay halfway through it."""
    if len(steps) == 1:
        return thetas[0]
    begin, end = steps[0] - (steps[1] - steps[0]) / 2, steps[-1] + (steps[-1] - steps[-2]) / 2
    theta = thetas[0].copy()
    for i in range(1, len(steps)):
        progress = ((steps[i - 1] + steps[i]) / 2 - begin) / (end - begin)
        theta += decay(progress) * (thetas[i] - thetas[i - 1])
    return theta


def save(root, steps, seed=0):
    values = torch.randn(len(steps), 11, generator=torch.Generator().manual_seed(seed))
    for step, row in zip(steps, values, strict=True):
        write(root / f"checkpoint-{step}", {"w": row.clone()})
    return values.double().numpy()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    steps=st.lists(st.integers(1, 5000), min_size=1, max_size=12, unique=True).map(sorted),
    method=st.sampled_from(["power", "mean", "wsm"]),
    listed=st.booleans(),
    data=st.data(),
)
def test_equals_the_oracle_at_any_steps(steps, method, listed, data):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        thetas = save(root, steps, data.draw(st.integers(0, 999)))
        inputs = (
            data.draw(st.permutations(sorted(root.iterdir()))) if listed and steps[1:] else root
        )
        if method == "power":
            gamma, start = data.draw(st.floats(0, 40)), data.draw(st.integers(0, steps[0] - 1))
            flags = {"gamma": gamma, "update_after": start}
            wanted = power_oracle(thetas, steps, gamma, start)
        else:
            flags = {"last": (last := data.draw(st.integers(1, len(steps))))}
            wanted = thetas[-last:].mean(axis=0)
            if method == "wsm":
                wanted = decay_oracle(thetas[-last:], steps[-last:], lambda x: 1 - x**0.5)
        result = average(inputs, root / "out", method=method, **flags)
        assert_close(result, {"w": wanted}, atol=1e-6)

        stated = record(root / "out")
        used = [thetas[steps.index(step)] for step in stated["checkpoints"]]
        assert_close(result, {"w": np.dot(stated["coefficients"], used)}, atol=1e-6)
        assert (stated["weights"], stated["step"]) == (method, steps[-1])


def test_even_steps_give_the_known_weights(tmp_path):
    steps = [0, 100, 200, 300]
    thetas = save(tmp_path, steps)
    mean = average(tmp_path, tmp_path / "mean", method="mean")
    assert_close(mean, {"w": decay_oracle(thetas, steps, lambda x: 1 - x)})
    average(tmp_path, tmp_path / "wsm", method="wsm")
    falls = [0.5, 0.2071, 0.1589, 0.1340]
    assert record(tmp_path / "wsm")["coefficients"] == pytest.approx(falls, abs=1e-4)


@pytest.mark.parametrize("shrink", [0, 0.2, -0.1])
@pytest.mark.parametrize("start", [0, 4])
def test_power_equals_the_hooks_when_every_step_is_saved(shrink, start, tmp_path):
    trajectory = random_run(tmp_path, range(31))
    flags = {"method": "power", "gamma": 3, "shrink": shrink, "update_after": start}
    assert_close(average(tmp_path, tmp_path / "out", **flags), expected(trajectory, **flags))
    assert record(tmp_path / "out")["shrink"] == shrink
    assert record(tmp_path / "out")["bema"]["gamma"] == 3


def test_shrink_takes_an_initial_model(tmp_path):
    thetas = save(tmp_path / "run", [900, 1001])
    assert "without --shrink" in refusal(tmp_path / "run", "--method=power", "--shrink=0.25")
    base = write(tmp_path / "base", {"w": torch.full((11,), 8.0)})
    result = average(tmp_path / "run", tmp_path / "out", method="power", shrink=0.25, initial=base)
    assert_close(result, {"w": 0.75 * power_oracle(thetas, [900, 1001], 17) + 2})


def test_power_does_not_read_checkpoints_of_negligible_weight(tmp_path):
    steps = list(range(100, 1001, 100))
    thetas = save(tmp_path, steps)
    (tmp_path / "checkpoint-300/model.safetensors").unlink()
    result = average(tmp_path, tmp_path / "out", method="power")
    assert_close(result, {"w": power_oracle(thetas, steps, 17)}, atol=3e-7)
    assert record(tmp_path / "out")["checkpoints"] == steps[3:]


@pytest.mark.parametrize(("steps", "told"), [([5], True), ([80, 100], True), ([95, 100], False)])
def test_a_result_that_is_nearly_the_last_checkpoint_is_pointed_out(steps, told, tmp_path):
    save(tmp_path, steps)
    status, said = command(tmp_path, tmp_path / "out", "--method=power")
    assert status == 0 and ("nearly the last checkpoint" in said) == told


@pytest.mark.parametrize("method", ["power", "mean", "wsm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_frozen_weights_stay_as_they_are(method, dtype, tmp_path):
    frozen = random_run(tmp_path / "other", [0])[0]
    frozen = {key: value.to(dtype) for key, value in frozen.items()}
    for step in (90, 97, 100):
        write(tmp_path / f"checkpoint-{step}", frozen, sharded=True)
    result = average(tmp_path, tmp_path / "out", method=method)
    torch.testing.assert_close(result, frozen, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "method"),
    [([], "power"), (["--initial=checkpoint-0"], "power"), (["--bias_power=0.2"], "bema")],
)
def test_the_default_is_the_power_average_unless_a_flag_is_bemas(
    flags, method, tmp_path, monkeypatch
):
    save(tmp_path, [0, 1, 2])
    monkeypatch.chdir(tmp_path)
    assert main(["average", ".", "--output_dir=default", *flags]) == 0
    assert_close(
        weights(tmp_path / "default"), average(tmp_path, tmp_path / "named", method=method), 0
    )


@pytest.mark.parametrize("flags", [[], ["--last=3"]])
def test_a_mean_of_the_whole_run_points_to_last(flags, tmp_path):
    save(tmp_path, [1, 2, 3])
    status, said = command(tmp_path, tmp_path / "out", "--method=wsm", *flags)
    assert status == 0 and ("--last N leaves them out" in said) == (not flags)
