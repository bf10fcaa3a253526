"""What `scale-bema average` computes."""

import json
import resource
from pathlib import Path

import pytest
import torch

from scale_bema.checkpoint import tensor_file
from tests.posthoc.folders import (
    assert_close,
    average,
    command,
    expected,
    random_run,
    weights,
    write,
)

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "averaging/reference_averages.json").read_text()
)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['method']}{c['settings']}")
def test_equals_the_papers_code_and_trl(case, tmp_path):
    settings = dict(case["settings"])
    for step in range(settings.get("update_after", 0), 13, settings.pop("update_freq")):
        write(tmp_path / f"checkpoint-{step}", {"w": torch.tensor(REFERENCE["trajectory"][step])})
    for step, values in case["weights_at_step"].items():
        result = average(
            tmp_path, tmp_path / step, last_step=step, method=case["method"], **settings
        )
        assert_close(result, {"w": values}, atol=2e-7)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"alpha": -0.3},
        {"decay": 0.9},
        {"method": "ema", "decay": 0.5},
        {"method": "ouema", "bias_power": 0.4},
        {"method": "dema", "update_after": 3},
        {"update_freq": 6, "update_after": 3},  # so the read at step 12 comes between updates
    ],
    ids=str,
)
def test_equals_the_oracle_in_numeric_order_and_in_blocks(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", 36)
    monkeypatch.setattr("scale_bema.posthoc.average.STRIP", 6)
    trajectory = random_run(tmp_path, [0, 3, 6, 9, 12], sharded=bool(settings))
    result = average(tmp_path, tmp_path / "out", max_file_bytes=30, **settings)
    assert_close(result, expected(trajectory, **{"update_freq": 3} | settings))
    assert (tmp_path / "out/model.safetensors.index.json").exists()


def test_a_gap_is_one_update_at_its_own_step_and_is_pointed_out(tmp_path):
    for step, value in {0: 1.0, 90: 2.0, 390: 4.0, 480: 3.0}.items():
        write(tmp_path / f"checkpoint-{step}", {"w": torch.tensor([value])})
    status, said = command(tmp_path, tmp_path / "out")
    assert status == 0
    assert "no checkpoint between steps 90 and 390, though others are 90 apart" in said
    ema = 1.1 + (4 - 1.1) / 20
    ema += (3 - ema) / 490**0.5
    assert_close(weights(tmp_path / "out"), {"w": [ema + 2 / 490**0.2]})
    record = json.loads((tmp_path / "out/scale_bema.json").read_text())
    assert (record["weights"], record["step"], record["checkpoints"]) == (
        "standard",
        480,
        [90, 390, 480],
    )


def test_an_early_last_checkpoint_is_no_gap(tmp_path):
    random_run(tmp_path, [0, 4, 8, 9])
    assert "no checkpoint between" not in command(tmp_path, tmp_path / "out")[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("method", ["bema", "ouema"])
def test_the_dtype_stays_and_is_rounded_to_once(dtype, method, tmp_path):
    trajectory = random_run(tmp_path, range(20), dtype)
    result = average(tmp_path, tmp_path / "out", method=method)
    for key, values in expected(trajectory, update_freq=1, method=method).items():
        rounded = torch.tensor(values).to(dtype)
        torch.testing.assert_close(result[key], rounded, rtol=0, atol=1e-6)


def test_a_wider_initial_model_does_not_move_frozen_weights(tmp_path):
    wide = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    write(tmp_path / "base", {"w": wide, "unused_head": torch.ones(2)})
    write(tmp_path / "checkpoint-5", {"w": wide.bfloat16()})
    result = average(tmp_path, tmp_path / "out", initial=tmp_path / "base", alpha=3)
    torch.testing.assert_close(result, {"w": wide.bfloat16()}, rtol=0, atol=0)


def test_hundreds_of_checkpoints_need_few_file_handles(tmp_path):
    trajectory = [{"w": torch.tensor([step / 300])} for step in range(301)]
    for step, tensors in enumerate(trajectory):
        write(tmp_path / f"checkpoint-{step}", tensors)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len([*Path("/dev/fd").iterdir()]) + 100, limits[1]))
    try:
        result = average(tmp_path, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_close(result, expected(trajectory, update_freq=1))


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_shows_on_a_terminal_only(terminal, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    random_run(tmp_path, [0, 1, 2])
    assert ("100%" in command(tmp_path, tmp_path / "out")[1]) == (terminal == "1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_and_unit_vectors_under_any_name_are_the_last_checkpoints(dtype, tmp_path):
    torch.manual_seed(0)
    saved = []
    for step in range(3):
        keep = (torch.rand(4, 5) > 0.3 * step).float()
        tensors = {
            "keep": keep,
            "additive": keep.log(),
            "axis": torch.nn.functional.normalize(torch.randn(1, 9)),
            "w": torch.randn(4, 5).index_fill(0, torch.tensor(0), 0),  # starts like a mask
            "gate": torch.full((3,), float(step > 1)),
        }
        saved.append({key: tensor.to(dtype) for key, tensor in tensors.items()})
        write(tmp_path / f"checkpoint-{step}", saved[-1])
    means = {
        key: sum(each[key].double() for each in saved).div(3).to(dtype) for key in ("w", "gate")
    }
    torch.testing.assert_close(
        average(tmp_path, tmp_path / "out", method="mean"), saved[-1] | means
    )


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("epoch=0-step={}.ckpt", lambda state, step: {"state_dict": state, "global_step": step}),
        ("model_{}.pt", lambda state, step: state),
        ("loss=0.{}.pth", lambda state, step: {"net": state, "opt": {"m": state}, "step": step}),
    ],
)
def test_a_run_of_single_files(name, wrap, tmp_path):
    trajectory = random_run(tmp_path / "unused", [12])
    (run := tmp_path / "run").mkdir()
    for step in (0, 4, 8, 12):
        torch.save(wrap(trajectory[step], step), run / name.format(step))
        torch.save({"state": {}}, run / f"optimizer_{step}.pt")
    assert "--allow_pickle" in command(run, tmp_path / "out")[1]
    wanted = expected(trajectory, update_freq=4)
    assert_close(average(run, tmp_path / "out", "--allow_pickle"), wanted)
    listed = sorted(run.glob(name.format("*")))
    assert_close(average(listed, tmp_path / "listed", "--allow_pickle"), wanted)
