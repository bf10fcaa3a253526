"""`pretrain_gpt` killed, stopped, moved to another layout, and given checkpoints that are wrong."""

import errno
import functools
import os
import shutil
from pathlib import Path

import pytest

from scale_bema.report.summary import read_run
from tests import oracle
from tests.contract.suite import assert_same
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import NVRX, runs
from tests.integrations.megatron_lm.runs import BEMA, NO_DROPOUT, STEPS, pretrain, weights
from tests.metrics.logs import dump
from tests.metrics.readers import read_accumulator
from tests.parallel.other_job import other_job
from tests.ranks import RankFailed, run_ranks

pytestmark = [pytest.mark.slow, runs.needs_entry]

OVERLAP = "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"


def assert_same_results(folder, other):
    for name in (".", "megatron/bema"):
        assert_same(weights(folder / name), weights(other / name))
    name = "bema/model.safetensors"
    assert (folder / name).read_bytes() == (other / name).read_bytes()
    first, second = (runs.record(each / "bema")["verdict"] for each in (folder, other))
    assert first == second and first["trials"]
    assert runs.curves(folder) == runs.curves(other)


def tracker(folder):
    return int((folder / "latest_checkpointed_iteration.txt").read_text())


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(2, f"{OVERLAP} {runs.EXPERTS}", id="experts-bf16"),
        pytest.param(4, runs.TP_PP, id="tp2-pp2"),
    ],
)
def test_a_kill_changes_no_bit(ranks, layout, data, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    flags = f"{data} {layout} {BEMA} --save-interval 3"
    pretrain(whole, f"{flags} --tensorboard-dir {whole}.logs", ranks)
    flags += f" --tensorboard-dir {killed}.logs"
    logs = Path(f"{killed}.logs")
    with pytest.raises(RankFailed):
        pretrain(killed, flags, ranks, kill_at=6)
    assert (tracker(killed), runs.rows(killed)[-1]["step"]) == (3, 5)
    assert read_accumulator(logs)["lm loss"][-1][0] > 3
    uncut = shutil.copytree(logs, tmp_path / "uncut")
    pretrain(killed, flags, ranks)
    assert_same_results(killed, whole)
    assert [row["attempt"] for row in runs.rows(killed)] == [1] * 3 + [2] * 5

    # TensorBoard's own reader shows Megatron's curves as if nothing had happened.
    expected, shown = read_accumulator(Path(f"{whole}.logs")), read_accumulator(logs)
    tags = ["lm loss", "lm loss vs samples", "lm loss validation vs samples", "eval/bema/loss"]
    assert [shown[tag] for tag in tags] == [expected[tag] for tag in tags]
    assert b"lm loss" in next((logs / "abandoned").iterdir()).read_bytes()
    # The dump finds the same in files that nobody has cut.
    shutil.copy(max(logs.glob("*tfevents*")), uncut)
    for dumped in (dump(logs), dump(uncut)):
        assert all(dumped[tag] == {str(s): v for s, v in expected[tag]} for tag in tags)


def test_rows_wait_for_megatrons_log_interval_or_a_checkpoint(data, tmp_path):
    each, rare = tmp_path / "each", tmp_path / "rare"
    flags = f"{data} --pipeline-model-parallel-size 2 {BEMA} --save-interval 5"
    pretrain(each, flags)
    with pytest.raises(RankFailed):
        pretrain(rare, f"{flags} --log-interval 100", kill_at=8)
    assert (tracker(rare), runs.rows(rare)[-1]["step"]) == (5, 5)
    pretrain(rare, f"{flags} --log-interval 3")
    assert runs.curves(rare) == runs.curves(each)


def test_a_run_goes_on_at_other_layouts(data, tmp_path):
    flags = f"{data} {BEMA} {NO_DROPOUT} --exit-interval 3"
    flags += " --use-distributed-optimizer --dist-ckpt-optim-fully-reshardable"
    pretrain(tmp_path, f"{flags} --tensor-model-parallel-size 2")
    assert read_run(tmp_path, "run").status.startswith(f"Stopped at step 3 of {STEPS}")
    pretrain(tmp_path, f"{flags} --pipeline-model-parallel-size 2")
    pretrain(tmp_path, flags)
    assert runs.record(tmp_path / "bema")["weights"] == "mix"
    runs.assert_ships(tmp_path, runs.expected(tmp_path))
    assert not [*tmp_path.rglob("*.old*")]
    assert [row["attempt"] for row in runs.rows(tmp_path)] == [1, 1, 1, 2, 2, 2, 3, 3]
    assert read_run(tmp_path, "run").status == f"Finished at step {STEPS} of {STEPS}."


def _die_before_a_save_counts(folder, flags):
    """The average of iteration 6 is written, and Megatron's save is still in its queue."""
    from megatron.training import training

    finalize = training.maybe_finalize_async_save

    def only_the_first(**options):
        if not (folder / "iter_0000006").exists():
            finalize(blocking=True)

    training.maybe_finalize_async_save = only_the_first
    runs.entry(folder, flags, kill_at=8)


@pytest.mark.skipif(not NVRX.is_dir(), reason="needs nvidia-resiliency-ext")
def test_a_kill_during_an_asynchronous_save_changes_no_bit(data, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    flags = f"{data} {BEMA} --use-distributed-optimizer --save-interval 3"
    pretrain(whole, flags)
    flags += " --async-save --use-persistent-ckpt-worker"
    preload = "tests.integrations.megatron_lm.preload_async"
    with pytest.raises(RankFailed):
        run_ranks(2, _die_before_a_save_counts, killed, flags, preload=preload)
    assert tracker(killed) == 3
    assert (killed / "iter_0000006/bema_state/manifest.json").is_file()
    run_ranks(2, runs.entry, killed, flags, preload=preload)
    assert_same_results(killed, whole)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    """A run whose update_freq was chosen for it, and the flags that go on with it."""
    folder, flags = tmp_path_factory.mktemp("finished"), f"{data} --bema --no-bema-snapshot"
    pretrain(folder, flags, 1)
    return folder, flags


def test_a_kill_before_the_exports_changes_no_tuned_weight(finished, tmp_path):
    whole, flags = finished
    unwritten = shutil.ignore_patterns("bema", "megatron")
    shutil.copytree(whole, tmp_path, ignore=unwritten, dirs_exist_ok=True)
    pretrain(tmp_path, flags, 1)
    assert_same_results(tmp_path, whole)


def _run_out_of_time_in_a_validation(folder, flags):
    from megatron.training import training

    evaluate = training.evaluate

    def late(*args, **kwargs):
        training._TRAIN_START_TIME -= 7200
        return evaluate(*args, **kwargs)

    training.evaluate = functools.wraps(evaluate)(late)
    runs.entry(folder, flags)


def test_a_time_limit_inside_a_swap_saves_the_live_weights(finished, tmp_path):
    flags = f"{finished[1]} --bema-evaluate ema --exit-duration-in-mins 60"
    launch(1, _run_out_of_time_in_a_validation, tmp_path, flags)
    assert tracker(tmp_path) == 4
    assert_same(weights(tmp_path), weights(finished[0], 4))
    assert "eval/live/loss" not in runs.rows(tmp_path)[-1]


def _flip_a_bit(state, other):
    file = max(state.glob("rank-*.safetensors"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


def _cut_the_manifest(state, other):
    os.truncate(state / "manifest.json", 50)


def _take_another_steps(state, other):
    shutil.rmtree(state)
    shutil.copytree(other, state)


@pytest.mark.parametrize("damage", [_flip_a_bit, _cut_the_manifest, _take_another_steps])
def test_a_wrong_state_is_refused_and_nothing_is_lost(damage, finished, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    state = tmp_path / "iter_0000006/bema_state"
    damage(state, tmp_path / "iter_0000005/bema_state")
    with pytest.raises(RankFailed, match=f"error: .*move {state} away"):
        pretrain(tmp_path, f"{finished[1]} --ckpt-step 6", 1)
    assert runs.rows(tmp_path) == runs.rows(finished[0])


def test_a_half_written_state_is_never_read(finished, tmp_path, capsys):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    state = tmp_path / "iter_0000006/bema_state"
    state.rename(state.with_name(".bema_state.partial"))
    flags = "--ckpt-step 6 --bema-method power --bema-gamma 1 --no-bema-tune"
    pretrain(tmp_path, f"{finished[1]} {flags}", 1)
    assert "iteration 6 has no BEMA state" in capsys.readouterr().out
    since = [weights(tmp_path, step) for step in (6, 7, 8)]
    runs.assert_ships(tmp_path, oracle.power(since, gamma=1))
    assert runs.record(tmp_path / "bema")["step"] == STEPS


def _on_a_bucket_mount(folder, flags):
    rename = Path.rename

    def only_files(path, target):
        if path.is_dir():
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return rename(path, target)

    Path.rename = only_files
    runs.entry(folder, flags)


def test_a_folder_that_cannot_be_renamed_is_refused_before_the_first_step(data, tmp_path):
    with pytest.raises(RankFailed, match=r"error: The file system of .* cannot rename a folder"):
        launch(2, _on_a_bucket_mount, tmp_path, f"{data} {BEMA}")
    assert not [*tmp_path.iterdir()]


def refused(folder, flags):
    """The exit status of one rank's program."""

    def leave(status):
        raise InterruptedError(status)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError) as ended:
        patch.setattr(os, "_exit", leave)
        patch.setattr("scale_bema.pretrain_gpt.entry.global_rank", lambda: 0)  # others linger
        runs.entry(folder, flags)
    return ended.value.args[0]


def test_a_second_job_is_refused_before_megatron_opens_its_logs(data, tmp_path, capsys):
    flags = f"{data} --tensorboard-dir {tmp_path}/events --log-progress"
    with other_job(tmp_path):
        assert launch(2, refused, tmp_path, flags) == [2, 2]
    assert capsys.readouterr().out.count("error: Another job") == 2
    assert not [*tmp_path.iterdir()]
