"""Flags that Megatron-LM's example scripts carry, and that once ended a run or hung it."""

import multiprocessing
import sys
from unittest.mock import patch

import pytest
import torch

from scale_bema.report.summary import read_run
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import BEMA, STEPS

pytestmark = [pytest.mark.slow, runs.needs_entry]


def _entry_with_ramp(folder, flags):
    counts = {
        "--global-batch-size 4": "",
        f"--train-iters {STEPS}": "--train-samples 28",
        "--lr-warmup-iters": "--lr-warmup-samples",
        "--lr-wsd-decay-iters": "--lr-wsd-decay-samples",
    }
    for by_iterations, by_samples in counts.items():
        runs.FLAGS = runs.FLAGS.replace(by_iterations, by_samples)
    runs.entry(folder, flags)


def test_a_batch_size_ramp_by_samples_with_monitors_of_the_gpu(data, tmp_path, capsys):
    flags = f"{data} {BEMA} --no-bema-tune --step-batch-size-schedule '0:2 32:4'"
    flags += " --profile --profile-step-start 1 --profile-step-end 2 --record-memory-history"
    flags += f" --log-energy --log-memory-to-tensorboard --tensorboard-dir {tmp_path}/tensorboard"
    for _ in range(2):  # Megatron exits where the batch grows
        launch(1, _entry_with_ramp, tmp_path, flags)
    off = "profile, log_memory_to_tensorboard, record_memory_history, log_energy."
    assert off in capsys.readouterr().out
    # 32 tokens are two batches of 2 samples. Six batches of 4 follow.
    assert read_run(tmp_path, "run").status == "Finished at step 8 of 8."
    assert runs.record(tmp_path / "bema")["weights"] == "power"
    runs.assert_ships(tmp_path, runs.expected(tmp_path))


def _entry_with_graphed_steps(folder, flags):
    """Each step runs as if it were being captured, since a replay would run none of its Python."""
    from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper

    def capture(wrapper):
        (folder / "captured").touch()
        answers = dict.fromkeys(["is_initialized", "is_current_stream_capturing"], lambda: True)
        with patch.multiple(torch.cuda, **answers):
            return wrapper.optimizer_step_func()

    OptimizerCudaGraphWrapper.__call__ = capture
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda optimizer: None
    with patch("torch.optim.adam._get_capturable_supported_devices", return_value=["cpu"]):
        runs.entry(folder, flags)


def test_a_step_in_a_cuda_graph_is_followed_from_outside_it(data, tmp_path):
    launch(1, _entry_with_graphed_steps, tmp_path, f"{data} {BEMA} --optimizer-cuda-graph")
    assert (tmp_path / "captured").exists() and runs.record(tmp_path / "bema")["step"] == STEPS
    runs.assert_ships(tmp_path, runs.expected(tmp_path))


def test_full_validation_of_a_single_set(data, tmp_path, capsys):
    one = data.split()[2]
    flags = f"--train-data-path {one} --valid-data-path {one} --test-data-path {one}"
    flags += f" --full-validation {BEMA}"
    flags += " --no-bema-tune --micro-batch-size 1 --global-batch-size 1 --save-interval 100"
    runs.pretrain(tmp_path, f"{flags} --seq-length 256 --max-position-embeddings 256", 1)
    log = capsys.readouterr().out
    _, [(_, first), (_, last), (_, again), _] = runs.megatrons_numbers(log)
    assert log.rpartition("Evaluating on ")[2].startswith("2 samples")  # the test's --eval-iters
    assert last == again
    logged = [row["eval/live/loss"] for row in runs.rows(tmp_path) if "eval/live/loss" in row]
    assert logged == pytest.approx([float(first), float(last)], rel=1e-6)


def test_a_split_without_validation_data(data, tmp_path, capsys):
    runs.pretrain(tmp_path, f"{data} {BEMA} --split 100,0,0 --save-interval 100", 1)
    log = capsys.readouterr().out
    assert "no validation split" in log
    assert f"Ship {tmp_path / 'bema'}\nIt holds the power average" in log


def _workers_after_an_error(folder, flags):
    from megatron.training import training

    from scale_bema.pretrain_gpt import main

    step = training.train_step

    def step_or_fail(*args, iteration, **kwargs):
        if iteration == 1:
            raise RuntimeError(f"Failed with {len(multiprocessing.active_children())} workers")
        return step(*args, iteration=iteration, **kwargs)

    training.train_step = step_or_fail
    sys.argv, status = ["pretrain_gpt.py", *runs.argv(folder, flags)], 0
    try:
        main()
    except SystemExit as stop:
        status = stop.code
    workers = multiprocessing.active_children()
    for worker in workers:
        worker.kill()
    return status, len(workers)


def test_an_error_leaves_no_worker_that_ignores_sigterm(data, tmp_path, capsys):
    flags = f"{data} {BEMA} --exit-signal-handler --num-workers 1 --eval-interval 1"
    assert launch(1, _workers_after_an_error, tmp_path, flags) == [(1, 0)]
    assert "RuntimeError: Failed with 3 workers" in capsys.readouterr().out
