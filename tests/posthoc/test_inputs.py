"""Which checkpoints a command takes from a run's folder or from a list, and their steps."""

import json

import pytest
import torch

from scale_bema.errors import InputError
from scale_bema.posthoc.inputs import checkpoints_in, step_of
from tests.posthoc.folders import assert_close, average, command, export, record, weights, write


def model(folder, value, step=None):
    write(folder, {"w": torch.tensor([float(value)])})
    if step is not None:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def refused(folders, target, *flags):
    existed = target.exists()
    status, said = command(folders, target, *flags)
    assert status == 2 and target.exists() == existed
    return said


def touch(root, files):
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("checkpoint-5/x step-7/.metadata trainer_state.json", "checkpoint-5"),
        ("step-5/.metadata best/.metadata checkpoints/step-9/.metadata", "best step-5"),
        ("step-5/model.pt eval-step-7/scores.json", "step-5"),
        ("step-5/model.pt step-7/model.safetensors step-7/scale_bema.json", "step-5"),
        ("step_5.pt optimizer_5.pt notes.pt", "step_5.pt"),
        ("checkpoint/step-5/.metadata best/.metadata", "checkpoint/step-5"),
        ("lightning_logs/version_0/checkpoints/last.ckpt", "lightning_logs/*/*/last.ckpt"),
        ("a/step-5/.metadata plots/loss.png", "a/step-5"),
        ("best/.metadata last/.metadata", "best last"),
        # These folders are one checkpoint themselves.
        ("trainer_state.json global_step5/mp_rank_00_model_states.pt", ""),
        ("model/.metadata optimizer/.metadata", ""),
    ],
)
def test_the_checkpoints_of_a_run(files, found, tmp_path):
    touch(tmp_path, files)
    assert checkpoints_in(tmp_path) == [next(tmp_path.glob(name)) for name in found.split()]


def test_several_runs_are_refused(tmp_path):
    touch(tmp_path / "lightning_logs", "version_0/checkpoints/a.ckpt version_1/checkpoints/a.ckpt")
    with pytest.raises(InputError, match=r"holds several runs: .*version_0, .*version_1"):
        checkpoints_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "saved", "step"),
    [
        ("step-1.pt", {"step": 2}, 1),
        ("model_3.pt", {"step": 2}, 2),
        ("model_3.pt", {"optimizer": {"state": {0: {"step": 4}}}}, 3),
        ("last.pt", {"optimizer": {"state": {0: {"step": 4}}}}, 4),
        ("last.pt", {"data": {"loader": {"step": 5}}}, None),
    ],
)
def test_the_step_of_a_checkpoint(name, saved, step, tmp_path):
    torch.save(saved, tmp_path / name)
    assert step_of(tmp_path / name, allow_pickle=True) == step


@pytest.mark.parametrize("method", ["bema", "wsm"])
def test_steps_from_trainer_state_give_what_the_run_gives(method, tmp_path):
    values = {0: 1, 90: 2, 97: 5, 100: 3}
    listed = [model(tmp_path / f"m{value}", value, step) for step, value in values.items()]
    for step, value in values.items():
        model(tmp_path / f"checkpoint-{step}", value)
    from_run = average(tmp_path, tmp_path / "a", method=method, last_step=97)
    assert average(listed, tmp_path / "b", method=method, last_step=97) == from_run
    stated = record(tmp_path / "b")
    assert stated.pop("folders")[-2:] == [str(listed[1]), str(listed[2])]
    assert stated == record(tmp_path / "a")


def test_a_shell_glob_is_put_in_order_within_each_run(tmp_path):
    names = ["a/checkpoint-1000", "a/checkpoint-200", "b/checkpoint-100", "b/checkpoint-30", "end"]
    listed = [model(tmp_path / name, 1) for name in names]
    average(listed, tmp_path / "out", method="mean")
    assert record(tmp_path / "out")["folders"] == [str(listed[i]) for i in (1, 0, 3, 2, 4)]


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ([None] * 3, "/z give its step"),
        ([5, 9, None], "/x give its step"),
        ([5, 5, 5], "y (step 5) is no later than"),
        ([5, 9, 7], "x (step 7) is no later than"),
    ],
)
def test_folders_without_rising_steps_are_evenly_spaced_in_the_order_given(steps, why, tmp_path):
    listed = [model(tmp_path / n, v, s) for n, v, s in zip("zyx", (1, 2, 6), steps, strict=True)]
    (tmp_path / "x/notes.txt").write_text("of the last")
    status, said = command(listed, tmp_path / "wsm", "--method=wsm")
    assert status == 0 and why in said and "evenly spaced" in said
    wanted = 1 + (1 - (1 / 3) ** 0.5) * 1 + (1 - (2 / 3) ** 0.5) * 4
    assert_close(weights(tmp_path / "wsm"), {"w": [wanted]})
    assert (tmp_path / "wsm/notes.txt").read_text() == "of the last"

    assert_close(average(listed, tmp_path / "mean", method="mean", last=2), {"w": [4]})
    assert record(tmp_path / "mean") == {
        **{"version": 1, "weights": "mean", "step": 0},
        **{"folders": [str(listed[1]), str(listed[2])], "coefficients": [0.5, 0.5]},
    }
    for flags in ([], ["--method=power"], ["--method=mean", "--last_step=2"]):
        assert why in refused(listed, tmp_path / "out", *flags)


def test_lists_that_are_refused(tmp_path):
    a, b, out = model(tmp_path / "a", 1), model(tmp_path / "b", 2), tmp_path / "out"
    (tmp_path / "link").symlink_to(a)
    (tmp_path / "empty").mkdir()
    for extra, message in [
        (a, "are the same checkpoint"),
        (tmp_path / "link", "are the same checkpoint"),
        (tmp_path / "missing", "missing cannot be read as a folder"),
        (tmp_path / "empty", "out of the list"),
        (write(tmp_path / "wide", {"w": torch.ones(2)}), "has shape (2,), not (1,)"),
    ]:
        assert message in refused([a, extra, b], out, "--method=mean")
    for state in ("{", "[]", "{}", '{"global_step": "5"}', '{"global_step": -1}'):
        (a / "trainer_state.json").write_text(state)
        assert str(a / "trainer_state.json") in refused([a, b], out, "--method=mean")


def test_the_target_is_no_input(tmp_path):
    listed = [model(tmp_path / f"run/checkpoint-{step}", step) for step in (1, 2)]
    for target in (listed[0], tmp_path / "run"):
        said = refused(listed, target, "--method=mean")
        assert "is or holds the input" in said and "Delete" not in said
    assert "pass for a checkpoint" in refused(
        listed, tmp_path / "run/checkpoint-3", "--method=mean"
    )
    base = model(tmp_path / "base", 0)
    assert "is or holds the input" in refused(listed, base, "--initial", base)
    for target, cause in [(listed[1], "is or holds"), (tmp_path / "run/checkpoint-3", "pass for")]:
        status, said = export(tmp_path / "run", target, "--weights=live")
        assert status == 2 and cause in said
    assert weights(listed[0])["w"] == 1
