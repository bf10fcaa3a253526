"""Hands Megatron's own parser, builders and loss to its `pretrain`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import datasets
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training import argument_utils, arguments, global_vars, inprocess_restart, training
from megatron.training.callbacks import Callback
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func

from scale_bema.integrations.megatron_lm import MegatronBEMACallback
from scale_bema.integrations.megatron_lm.tensorboard_log import TensorBoardCleaner
from scale_bema.pretrain_gpt import cpu, flags, keep_iteration, repairs, start
from scale_bema.pretrain_gpt.forward import forward_step


def run(callback_options: dict[str, Any] | None) -> None:
    callback = TensorBoardCleaner()  # which the BEMA callback is too
    if callback_options is not None:
        callback = MegatronBEMACallback(**callback_options)
    run_with(callback)


def run_with(callback: Callback, adjust: Callable[[Namespace], None] | None = None) -> None:
    """Pre-train as `sys.argv` says. `adjust` may change the flags once Megatron has parsed them."""
    if not torch.cuda.is_available():
        cpu.patch_pretrain()
    repairs.apply()
    # Megatron runs `make` for its dataset helpers. The wheel has them built, and no Makefile.
    if not Path(datasets.__file__).with_name("Makefile").exists():
        training.initialize_megatron = partial(
            training.initialize_megatron, skip_dependency_compilation=True
        )
    args = arguments.parse_and_validate_args(extra_args_provider=flags.add_flags)
    if adjust:
        adjust(args)
    if "keep_pretrained_iteration" in args:
        keep_iteration.keep_pretrained_iteration(args)
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    pretrain, store = inprocess_restart.maybe_wrap_for_inprocess_restart(training.pretrain)
    with ExitStack() as held:
        start.lock_at_start(held)
        pretrain(
            config,
            _datasets,
            ModelType.encoder_or_decoder,
            partial(forward_step, build_loss_func(config)),
            get_embedding_ranks=_embedding_ranks,
            store=store,
            callbacks=[callback],
        )


def _datasets(sizes: Any, vp_stage: int | None = None) -> Any:
    return build_gpt_datasets(sizes, vp_stage)


_datasets.is_distributed = True  # type: ignore[attr-defined]  # every rank calls the builder


def _embedding_ranks(stages: list[int]) -> list[int]:
    """The pipeline stages that hold the input embedding or a copy of it."""
    model = global_vars.get_run_config().model
    tied = stages[-1:] if model.share_embeddings_and_output_weights else []
    return sorted({stages[0], *tied, *get_mtp_ranks(stages, model.transformer)})
