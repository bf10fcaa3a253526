"""`--gamma`, against averages that kept that γ all along, and against the formula by itself."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from scale_bema import BEMAConfig, attach
from scale_bema.cli.main import main
from scale_bema.posthoc.window import Window
from tests import oracle
from tests.posthoc.folders import assert_close, assert_exports, export, record, weights

STEPS, EVERY = 1000, 50


def walk(root, steps, every, config=None, extra=None, resume=None):
    """Weights that drift, with noise. Returns them at every step."""
    torch.manual_seed(0)
    model = nn.ParameterDict({"w": torch.zeros(64)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    bema = attach(model, config, optimizer=optimizer, extra=extra)
    drift, trajectory = torch.randn(64) / steps, [{"w": np.zeros(64)}]
    for step in range(1, steps + 1):
        model.w.grad = model.w.detach() - (drift * step + 0.01 * torch.randn(64))
        optimizer.step()
        trajectory.append({"w": model.w.detach().double().numpy()})
        if step % every == 0:
            bema.save(root / f"checkpoint-{step}/bema_state")
            save_file(model.state_dict(), root / f"checkpoint-{step}/model.safetensors")
        if resume and step == resume[0]:
            bema.detach()
            bema = attach(model, config, optimizer=optimizer, extra=resume[1])
            bema.load(root / f"checkpoint-{step}/bema_state")
    return trajectory, bema


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("walk")
    return root, walk(root, STEPS, EVERY)[0]


def distance(one, other):
    return np.linalg.norm(np.asarray(one["w"]) - other["w"])


@pytest.mark.parametrize(("gamma", "share"), [(0, 0.1), (3, 0.1), (7, 0.15), (35, 0.3), (70, 0.3)])
def test_it_comes_close_to_the_average_that_kept_that_gamma(run, gamma, share, tmp_path):
    root, trajectory = run
    status, said = export(root, tmp_path, f"--gamma={gamma}")
    assert status == 0 and f"{record(tmp_path)['coverage']:.0%} of the window" in said
    assert record(tmp_path)["bema"]["gamma"] == gamma
    kept = oracle.power(trajectory, gamma)
    assert distance(weights(tmp_path), kept) < share * distance(oracle.power(trajectory, 17), kept)


def test_each_segment_is_the_weighted_mean_of_its_steps(tmp_path):
    """Up to step 200, the average is updated at every step."""
    thetas = np.array([step["w"] for step in walk(tmp_path, 120, 10)[0]])
    in_segment = np.diff(np.arange(121.0) ** 18)
    means = [
        np.average(thetas[s + 1 : s + 11], 0, in_segment[s : s + 10]) for s in range(0, 120, 10)
    ]
    for end in (120, 100):
        wanted = np.average(means[: end // 10], 0, np.diff(np.arange(0.0, end + 1, 10) ** 6))
        assert export(tmp_path, tmp_path / "out", "--gamma=5", f"--step={end}")[0] == 0
        assert_close(weights(tmp_path / "out"), {"w": wanted})
    assert (
        export(tmp_path / "checkpoint-100", tmp_path / "shrunk", "--gamma=5", "--shrink=0.5")[0]
        == 0
    )
    assert_close(weights(tmp_path / "shrunk"), {"w": wanted / 2})


def test_states_that_name_no_run_belong_to_the_run_that_went_on_from_them(tmp_path):
    """As those of the last release."""
    walk(tmp_path / "run", 100, 10)
    assert export(tmp_path / "run", tmp_path / "wanted", "--gamma=3")[0] == 0
    for step in range(10, 100, 10):
        manifest = tmp_path / f"run/checkpoint-{step}/bema_state/manifest.json"
        entries = json.loads(manifest.read_text())
        del entries["crc32"], entries["meta"]["run"]
        crc32 = zlib.crc32(json.dumps(entries).encode())
        manifest.write_text(json.dumps(entries | {"crc32": crc32}))
    assert_exports(tmp_path / "run", tmp_path / "wanted", "--gamma=3")


def test_a_gamma_that_the_run_kept_needs_one_checkpoint(tmp_path):
    extra = {"wide": BEMAConfig(gamma=3)}
    _, bema = walk(tmp_path / "run", 251, 251, extra=extra)
    for gamma, average in ((17, None), (3, "wide")):
        bema.export(tmp_path / "wanted", average=average)
        assert "cover 100%" in export(tmp_path / "run", tmp_path / "out", f"--gamma={gamma}")[1]
        assert torch.equal(weights(tmp_path / "out")["w"], weights(tmp_path / "wanted")["w"])


@pytest.mark.parametrize(
    ("kept", "gamma", "advice"),
    [
        ([1000], 10, "from further back"),
        ([950, 1000], 3, "from further back"),
        ([500, 1000], 35, "closer together"),
        (range(EVERY, STEPS + 1, EVERY), 300, "closer together"),
    ],
)
def test_a_window_that_the_checkpoints_cannot_give_is_refused(run, kept, gamma, advice, tmp_path):
    for step in kept:
        shutil.copytree(run[0] / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    status, said = export(tmp_path, tmp_path / "out", f"--gamma={gamma}")
    assert status == 2 and f"{len(kept)} checkpoint(s)" in said and advice in said
    assert not (tmp_path / "out").exists()


def test_states_of_another_average_and_damaged_ones_are_left_out(run, tmp_path):
    root = shutil.copytree(run[0], tmp_path / "run")
    walk(root, 875, 875, BEMAConfig(gamma=5))
    (root / "checkpoint-700/bema_state/manifest.json").write_text("{")
    status, said = export(root, tmp_path / "out", "--gamma=7")
    assert status == 0 and "Left out" in said and "checkpoint-700" in said
    assert not {700, 875} & {*record(tmp_path / "out")["checkpoints"]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gamma=-1", "negative"),
        ("--gamma=nan", "finite"),
        ("--gamma=7 --weights=ema", "not --weights"),
    ],
)
def test_bad_flags(run, flags, cause, tmp_path):
    status, said = export(run[0], tmp_path / "out", *flags.split())
    assert status == 2 and cause in said


def test_average_takes_the_stored_one_unless_a_method_is_named(run, tmp_path):
    root, trajectory = run
    for n, flags in enumerate([[], ["--gamma=7"]]):
        assert main(["average", str(root), f"--output_dir={tmp_path / str(n)}", *flags]) == 0
        assert_exports(root, tmp_path / str(n), *flags)
    assert_close(weights(tmp_path / "0"), oracle.power(trajectory, 17))
    assert main(["average", str(root), f"--output_dir={tmp_path / 'm'}", "--method=power"]) == 0
    assert "coefficients" in record(tmp_path / "m")


def test_extra_averages_are_added_at_a_resume(tmp_path):
    config = BEMAConfig(update_freq=2)
    extra = {
        "wide": BEMAConfig(gamma=3),
        "slow": BEMAConfig(method="ema", update_freq=2, decay=0.9),
    }
    trajectory, bema = walk(tmp_path, 30, 10, config, resume=(10, extra))
    late = oracle.average(trajectory[10:], method="ema", update_freq=2, decay=0.9)
    for choice, wanted in [
        ({}, oracle.power(trajectory, 17)),
        ({"weights": "standard"}, oracle.average(trajectory, update_freq=2)),
        ({"average": "wide"}, oracle.power(trajectory[10:], 3)),
        ({"average": "slow"}, late),
    ]:
        assert_close(dict(bema.named_tensors(**choice)), wanted)
    # That EMA did not start at θ₀, so a mix must not take a share of θ₀ out of it.
    assert {"wide", "slow.ema"} <= bema.averages.ingredients(bema.progress).keys()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    ends=st.lists(st.integers(1, 200), min_size=1, max_size=12, unique=True).map(sorted),
    kept=st.floats(0, 40),
    wanted=st.floats(0, 200),
)
def test_the_coverage_is_that_of_the_weights_that_the_steps_get(ends, kept, wanted):
    def profile(gamma, end):
        return np.diff((np.arange(ends[-1] + 1).clip(0, end) / end) ** (gamma + 1))

    window = Window.of(ends, kept, wanted)
    result = sum(
        coefficient * profile(kept, end) for end, coefficient in window.coefficients.items()
    )
    assert result.min() > -1e-8 and result.sum() == pytest.approx(1)
    shared = np.minimum(result, profile(wanted, ends[-1])).sum()
    assert window.coverage == pytest.approx(shared, abs=1e-7)
