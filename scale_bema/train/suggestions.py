"""What a name that is no setting probably meant: a typo, or another trainer's word for one."""

from collections.abc import Collection
from difflib import get_close_matches

# Our name, and the names in Transformers' and TRL's arguments, old and new.
_SPELLINGS = {
    "model": "model_name_or_path model_name model_id base_model",
    "precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs",
    "micro_batch_size": "per_device_train_batch_size per_device_eval_batch_size "
    "per_gpu_train_batch_size train_micro_batch_size_per_gpu",
    "global_batch_size": "train_batch_size",
    "packing": "padding_free packing_strategy eval_packing",
    "lr": "learning_rate",
    "lr_decay_style": "lr_scheduler_type lr_scheduler",
    "lr_warmup_iters": "warmup_steps",
    "min_lr": "lr_scheduler_kwargs",
    "adam_eps": "adam_epsilon",
    "clip_grad": "max_grad_norm gradient_clipping",
    "activation_checkpointing": "gradient_checkpointing",
    "seed": "data_seed",
    "distributed_timeout_minutes": "ddp_timeout",
    "eval_every": "eval_steps eval_strategy evaluation_strategy",
    "save_every": "save_steps save_strategy",
    "keep_checkpoints": "save_total_limit",
    "resume_from": "resume_from_checkpoint",
    "deepspeed_config": "deepspeed",
    "zero_stage": "fsdp fsdp_config",
    "lora": "use_peft use_lora",
    "data.train": "dataset dataset_name dataset_config dataset_train_split train_file",
    "data.weights": "interleave_probs probabilities",
    "data.eval": "eval_dataset dataset_test_split validation_file",
    "data.text_key": "dataset_text_field",
    "data.max_length": "max_seq_length",
    "metrics.console_every": "logging_steps logging_strategy",
    "metrics.wandb_project": "report_to",
    "metrics.wandb_name": "run_name",
}
_OURS = {theirs: ours for ours, names in _SPELLINGS.items() for theirs in names.split()}

# Where the value cannot be carried over as it is.
_NOTES = {
    "bf16": "Give it the value bf16.",
    "fp16": "Give it the value fp16.",
    "dtype torch_dtype mixed_precision": "It takes fp32, bf16 or fp16.",
    "per_device_eval_batch_size": "Evaluation uses it too.",
    "lr_scheduler_kwargs": "Each setting of the schedule stands by itself.",
    "ddp_timeout": "It counts minutes, not seconds.",
    "eval_strategy evaluation_strategy save_strategy logging_strategy": "It counts steps.",
    "resume_from_checkpoint": "A run that is already in output_dir resumes without it.",
    "fsdp fsdp_config": "Stage 3 shards what FSDP does.",
    "dataset_config dataset_train_split dataset_test_split": "Write NAME,subset=S,split=S.",
    "report_to": "It turns W&B on. TensorBoard is on by default.",
}
_WITHOUT_A_SETTING = {
    "do_train do_eval": "Every run trains and evaluates.",
    "optim": "The optimizer is AdamW.",
    "completion_only_loss assistant_only_loss": "The loss always falls on the responses alone.",
    "lora_dropout": "Adapters train without dropout.",
    "load_in_4bit load_in_8bit": "Quantised models are not supported.",
    "trust_remote_code": "Only models whose code is in Transformers are supported.",
    "use_liger_kernel": "The loss is already computed without whole logits.",
    "push_to_hub": "Nothing is uploaded: the models are written to output_dir.",
}


def is_foreign_spelling(name: str) -> bool:
    return name in _OURS or bool(_entries(_WITHOUT_A_SETTING, name))


def suggestion(name: str, known: Collection[str], cutoff: float) -> str | None:
    """A sentence or two for `name`, which has underscores. `cutoff` is how alike a typo must be."""
    if members := [setting for setting in known if setting.startswith(f"{name}.")]:
        return f"Did you mean {members[0]}? It is a group of {len(members)} settings."
    spellings = _spellings(known)
    flat = name[:100].lower().replace(".", "_")
    # Such as batch_size, which is the run's own and not that of a group.
    ending = [key for key in known if "." not in key and key.endswith(f"_{flat}")]
    if 1 <= len(ending) <= 3 and flat not in {*known, *_OURS}:
        return f"Did you mean {' or '.join(ending)}?"
    found = [key for key in (flat, name.rpartition(".")[2]) if key in spellings]
    if not found and (reasons := _entries(_WITHOUT_A_SETTING, flat)):
        return f"Leave it out. {reasons[0]}"
    # A high bar, since Transformers has many names that are alike and mean different things.
    found = found or get_close_matches(flat, spellings, n=1, cutoff=max(cutoff, 0.85))
    # Such as warmup, which is no likelier to be one of its two matches than the other.
    words = set(flat.split("_"))
    wider = [key for key in known if words <= set(key.replace(".", "_").split("_"))]
    if not found and 1 <= len(wider) <= 3:
        return f"Did you mean {' or '.join(wider)}?"
    found = found or get_close_matches(flat, spellings.keys() - _OURS, n=1, cutoff=cutoff)
    if not found:
        return None
    return " ".join([f"Did you mean {spellings[found[0]]}?", *_entries(_NOTES, found[0])])


def _entries(table: dict[str, str], name: str) -> list[str]:
    return [text for names, text in table.items() if name in names.split()]


def _spellings(known: Collection[str]) -> dict[str, str]:
    """The setting that each spelling stands for. Of two with the same spelling, the later wins."""
    names = [*known, *(name.removesuffix(".enabled") for name in known)]
    return (
        {name.rpartition(".")[2]: name for name in reversed(names)}
        | {theirs: ours for theirs, ours in _OURS.items() if ours in names}
        | {name.replace(".", "_"): name for name in names}
    )
