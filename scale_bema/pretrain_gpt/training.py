"""The training script: Megatron's own parser, builders and loss, handed to its `pretrain`.

The forward step is written here, since it is the one part that Megatron's wheel lacks.
"""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import datasets, mpu, utils
from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank
from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks, mtp_on_this_rank
from megatron.training import argument_utils, arguments, global_vars, inprocess_restart, training
from megatron.training.callbacks import Callback
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func
from megatron.training.utils import is_first_or_last_pipeline_stage

from scale_bema.integrations.megatron_lm import MegatronBEMACallback
from scale_bema.integrations.megatron_lm.loop import TensorBoardCleaner
from scale_bema.pretrain_gpt import cpu, flags, patches

# The batch's keys, and the names of the same tensors in `GPTModel.forward`.
_INPUTS = {"tokens": "input_ids"} | {
    key: key for key in ("labels", "loss_mask", "attention_mask", "position_ids")
}
_PACKING_KEYS = (
    "cu_seqlens",
    "cu_seqlens_padded",
    "max_seqlen",
    "local_cp_size",
    "dynamic_cp_group",
)


def run(callback_options: dict[str, Any] | None) -> None:
    """Pre-train with the BEMA callback, or without it if `callback_options` is None."""
    if callback_options is None:
        run_with(TensorBoardCleaner())  # the BEMA callback includes this one
    else:
        run_with(MegatronBEMACallback(**callback_options))


def run_with(callback: Callback, adjust: Callable[[Namespace], None] | None = None) -> None:
    """Pre-train as `sys.argv` says. `adjust` may change the flags once Megatron has parsed them."""
    if not torch.cuda.is_available():
        cpu.patch_pretrain()
    patches.repair_flags()
    # Megatron runs `make` for its dataset helpers. The wheel has them built, and no Makefile.
    if not Path(datasets.__file__).with_name("Makefile").exists():
        training.initialize_megatron = partial(
            training.initialize_megatron, skip_dependency_compilation=True
        )

    args = arguments.parse_and_validate_args(extra_args_provider=flags.add_flags)
    if adjust:
        adjust(args)
    if "keep_pretrained_iteration" in args:
        patches.keep_pretrained_iteration(args)
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)

    pretrain, store = inprocess_restart.maybe_wrap_for_inprocess_restart(training.pretrain)
    with ExitStack() as held:
        patches.lock_at_start(held)
        pretrain(
            config,
            _datasets,
            ModelType.encoder_or_decoder,
            partial(_forward_step, build_loss_func(config)),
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


def _forward_step(
    loss_func: Callable, data_iterator: Any, model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable]:
    timer = global_vars.get_timers()("batch-generator", log_level=2)
    timer.start()
    with training.stimer(bdata=True):
        inputs = _next_inputs(data_iterator, model)
    timer.stop()
    with training.stimer:
        output = (model.build_schedule_plan if return_schedule_plan else model)(**inputs)
    return output, partial(loss_func, inputs["loss_mask"], model=model)


def _next_inputs(data_iterator: Any, model: Any) -> dict[str, Any]:
    """This rank's part of the next micro-batch, as the model's arguments."""
    run = global_vars.get_run_config()
    config, stage = run.model.transformer, utils.get_attr_wrapped_model(model, "vp_stage")
    # A stage with multi-token prediction layers needs the tokens, even in the middle of a pipeline.
    has_mtp = mtp_on_this_rank(
        layout=config.pipeline_model_parallel_layout,
        mtp_num_layers=config.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=stage,
        pp_group=mpu.get_pipeline_model_parallel_group(),
    )
    if config.sequence_packing_scheduler is not None:
        values = get_batch_on_this_rank_for_sequence_packing(
            data_iterator,
            vpp_size=config.virtual_pipeline_model_parallel_size,
            mtp_on_this_rank=has_mtp,
            vp_stage=stage,
            dynamic_cp=config.dynamic_context_parallel,
            pg_collection=utils.get_attr_wrapped_model(model, "pg_collection"),
            config=config,
        )
        names = (*_INPUTS.values(), "packed_seq_params", "padding_mask")
        return dict(zip(names, values, strict=True))
    # The middle stages need only the boundaries of packed sequences.
    if not (is_first_or_last_pipeline_stage(stage) or has_mtp or run.data.has_cu_seqlens()):
        return dict.fromkeys(_INPUTS.values())

    batch = _broadcast_batch(data_iterator, run, stage, has_mtp, training=model.training)
    batch = utils.flatten_batch_for_packed_sequences(batch)
    if batch["cu_seqlens"] is not None and model.training:
        training.update_seqlen_stats_from_cu_seqlens(batch["cu_seqlens"][0])
    # Each context-parallel rank keeps its own part of every sequence.
    mine = get_batches_on_this_cp_rank(
        batch,
        "zigzag",
        config.dynamic_context_parallel,
        mpu.get_context_parallel_group(),
        dynamic_cp_group_func=mpu.get_dynamic_data_context_parallel_groups,
        use_per_sequence_balancing=run.data.use_per_sequence_balancing(),
        sequence_parallel=config.sequence_parallel,
        tp_group=mpu.get_tensor_model_parallel_group(),
        tokens_per_sample=config.max_seq_length_per_sample,
    )
    inputs = {name: mine.get_batch()[key] for key, name in _INPUTS.items()}
    inputs["padding_mask"] = mine.get_batch().get("padding_mask")
    return inputs | {"packed_seq_params": mine.get_packed_seq_params()}


def _broadcast_batch(
    data_iterator: Any, run: Any, stage: int | None, has_mtp: bool, *, training: bool
) -> dict[str, Any]:
    """The first tensor rank reads the micro-batch, and sends it to the others."""
    config, rank = run.model.transformer, mpu.get_tensor_model_parallel_rank()
    read = next(data_iterator) if rank == 0 else {}
    batch = {
        key: None if read.get(key) is None else read[key].cuda(non_blocking=True)
        for key in (*_INPUTS, *_PACKING_KEYS)
    }
    size = run.train.micro_batch_size if training else run.validation.eval_micro_batch_size
    return utils.get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=run.data.has_cu_seqlens(),
        dynamic_cp=config.dynamic_context_parallel,
        create_attention_mask_in_dataloader=run.data.creates_attention_mask(),
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=mpu.get_tensor_model_parallel_group(),
        cp_size=config.context_parallel_size,
        tp_rank=rank,
        micro_batch_size=size,
        seq_length=config.max_seq_length_per_sample,
        mtp_on_this_rank=has_mtp,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
