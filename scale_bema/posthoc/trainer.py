"""What only our trainer's checkpoints record: the export's names and files, and a LoRA's base."""

import warnings
from pathlib import Path

from scale_bema.errors import InputError
from scale_bema.export import hub_kernels
from scale_bema.export.conversion import rearranged
from scale_bema.export.json_files import edited, settings_in, token_ids
from scale_bema.export.libraries import meta_model
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.source_files import complete, copy_model_files, local_folder
from scale_bema.export.tensors import Tensors
from scale_bema.file_names import MODEL_FILES
from scale_bema.run_folder import frozen_base
from scale_bema.run_folder.trainer_state import TrainerCheckpoint
from scale_bema.sharding.shard import LazyShard, Shard

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def convert_trainer_names(saved: TrainerCheckpoint, tensors: Tensors) -> Tensors:
    """A checkpoint records the export's names, unless tensors are also split or joined."""
    if renamed := saved.exported_as:
        return {name: t for key, t in tensors.items() if (name := renamed.get(key, key))}
    model = meta_model(settings_in(saved.path / MODEL_FILES / "config.json"))
    return tensors if model is None else rearranged(model, tensors)


def initial_model(saved: TrainerCheckpoint) -> Path | None:
    """The run's `--model`, if it is on this machine."""
    return local_folder(saved.run.settings.get("model"))


def write_trainer_files(saved: TrainerCheckpoint, folder: Path) -> None:
    files = saved.path / MODEL_FILES
    copy_model_files(files, folder)
    # For a checkpoint that has only the files that Transformers saves.
    complete(folder, initial_model(saved), is_origin=True)
    # Only the first release's record lacks this key. Later trainers add the tokens themselves.
    if "batching" not in saved.state.meta["run"] and (files / "chat_template.jinja").exists():
        _stop_at_end_of_turn(folder)


def _stop_at_end_of_turn(folder: Path) -> None:
    """A base model's `eos_token_id` lacks the tokens with which its chat template ends a turn."""
    from transformers import AutoTokenizer

    from scale_bema.data.chat import ConversationFormat

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    stops = dict.fromkeys(ConversationFormat(tokenizer, with_tools=False, variables={}).stop_tokens)
    file = folder / "generation_config.json"
    with edited(file if file.exists() else folder / "config.json") as settings:
        known = token_ids(settings.get("eos_token_id"))
        if added := [t for t in stops if tokenizer.convert_tokens_to_ids(t) not in known]:
            settings["eos_token_id"] = known + tokenizer.convert_tokens_to_ids(added)
            warnings.warn(
                f"This checkpoint does not record whether its run trained on chats. In case it "
                f"did, the export's eos_token_id also has {', '.join(added)}.",
                stacklevel=2,
            )


def base_to_merge(saved: TrainerCheckpoint) -> tuple[Tensors, ModelFormat]:
    """The base model's tensors, in host memory, and the format that merges adapters into them."""
    if (record := saved.run.lora) is None:
        raise InputError(f"{saved.path} is from a run without --lora: it has nothing to merge.")
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = saved.path / MODEL_FILES
    config = LoraConfig.from_pretrained(files)
    if not (source := config.base_model_name_or_path):
        raise InputError("The tiny default model is not kept. The run's merged/ has it merged.")
    dtype = _DTYPES[saved.run.settings["precision"]]
    try:
        with hub_kernels.restricted():
            model = AutoModelForCausalLM.from_pretrained(
                source,
                dtype=dtype,
                trust_remote_code=False,
                use_kernels=False,
                attn_implementation="eager",
            )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {source}, the base model of {saved.path}: {error}"
        ) from error
    model.add_adapter(config)
    model.generation_config.eos_token_id = record["eos_token_id"]
    stored = model.state_dict().keys() - saved.dtypes.keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    frozen = [(Shard.whole(name, t.shape), t.data) for name, t in tensors if name in stored]
    if frozen_base.checksum(frozen) != record["base_checksum"]:
        raise InputError(
            f"The weights of {source} are not those on which the adapters in {saved.path} were "
            f"trained."
        )
    tokenizer = AutoTokenizer.from_pretrained(files, trust_remote_code=False)
    base = {shard.key: LazyShard.of(shard, values) for shard, values in frozen}
    return base, format_for(model, tokenizer, merge_adapter=True)
