"""overhead.py's job under Megatron's flags: `pretrain` itself, with a callback that measures."""

import os
import sys
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.training import global_vars
from megatron.training.callbacks import Callback, CallbackContext

from benchmarks.scaling import blocks
from scale_bema import BEMA, attach
from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import suited_update_freq
from scale_bema.errors import InputError
from scale_bema.integrations.megatron_lm import results
from scale_bema.parallel import launch
from scale_bema.pretrain_gpt.flags import callback_options
from scale_bema.pretrain_gpt.training import run_with

# All that would write, or would interrupt the steps. --load stays, since it only reads.
_UNSET = """
    save save_params_interval save_activations_interval save_tokens_per_expert_interval
    save_wgrads_interval save_dgrads_interval ckpt_convert_format
    non_persistent_ckpt_type non_persistent_save_interval ckpt_pg_tensors_cache_path
    tensorboard_dir wandb_project logits_save_directory moe_routing_trace_path
    result_rejected_tracker_filename exit_interval exit_duration_in_mins
"""
_OFF = """
    async_save log_progress enable_one_logger enable_ft_package inprocess_restart profile
    record_memory_history exit_signal_handler
"""


def _leave_the_run_alone(args: Namespace, report_dir: Path) -> None:
    # Without --data-cache-path, Megatron writes its indexes beside the data.
    caches = [args.data_cache_path] if args.data_cache_path else args.data_path or []
    if any(blocks.is_inside(cache, args.save) for cache in caches):
        args.data_cache_path = str(report_dir / "data_cache")
    vars(args).update(dict.fromkeys(_UNSET.split(), None) | dict.fromkeys(_OFF.split(), False))
    args.config_logger_dir = ""
    # Another --eval-interval would change the data sets' sizes, and miss their cached indexes.
    args.start_eval_at_iter = sys.maxsize


class _Measured(Exception):
    """Leaves `pretrain` with the result, before its last validation and test."""


class _Measuring(Callback):
    def __init__(self, options: Namespace, hook_options: dict[str, Any]) -> None:
        self._options, self._hook_options = options, hook_options

    def on_train_start(self, context: CallbackContext) -> None:
        length = global_vars.get_run_config().train.train_iters
        blocks.check_length(length - context.train_state.iteration, self._options)
        self._samples = context.train_state.consumed_train_samples
        self._steps = self._measure(self._job(context, length))

    def on_train_step_start(self, context: CallbackContext) -> None:
        """A step lasts until the next one starts, so Megatron's logging is a part of it."""
        samples = context.train_state.consumed_train_samples
        tokens = (samples - self._samples) * global_vars.get_args().seq_length
        self._samples = samples
        self._steps.send(tokens or None)  # None starts the generator, before the first step

    def _measure(self, job: blocks.Job) -> blocks.Steps[None]:
        with blocks.scratch_folder(self._options.report_dir) as scratch:
            result = yield from blocks.measure(job, self._options, scratch)
        raise _Measured(result)

    def _job(self, context: CallbackContext, length: int) -> blocks.Job:
        """With the averages and the export that `MegatronBEMACallback` would have."""
        given, args = self._hook_options, global_vars.get_args()
        settings = asdict(given["config"]) | {"extra": given["extra"]}
        if given["update_freq"] == "auto":
            settings["update_freq"] = suited_update_freq(length - given["config"].update_after)
        options = {"optimizer": context.optimizer, "offload": given.get("offload")}
        if given["hf_config"]:
            options |= results.attach_options()

        def attach_averages(averages: AverageSet) -> BEMA:
            return attach(context.model, averages.main, extra=averages.extra, **options)

        label = (
            f"Megatron-LM TP {args.tensor_model_parallel_size} × PP "
            f"{args.pipeline_model_parallel_size}, {args.num_layers} layers of {args.hidden_size}"
        )
        return blocks.Job(label, AverageSet.from_json(settings), attach_averages, tokenizer=None)


def measure(options: Namespace, flags: list[str]) -> dict[str, Any]:
    callback = _Measuring(options, callback_options([*flags, "--bema"]))
    # Megatron opens the process groups in its own way, but knows only torchrun's variables.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    os.environ.update(launch.discover(os.environ, gpus))
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # only a single rank can lack these two
    os.environ.setdefault("MASTER_PORT", "0")
    sys.argv[1:] = flags
    try:
        run_with(callback, partial(_leave_the_run_alone, report_dir=options.report_dir))
    except _Measured as measured:
        torch.distributed.destroy_process_group()
        return measured.args[0]
    raise InputError("Megatron ended before the benchmark had all of its training steps.")
