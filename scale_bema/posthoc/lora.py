"""Merging the adapters of a LoRA run's checkpoint into the base model, which it does not hold."""

from scale_bema.errors import InputError
from scale_bema.export import hub_kernels
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.file_names import MODEL_FILES
from scale_bema.run_folder import frozen_base
from scale_bema.run_folder.trainer_state import TrainerCheckpoint
from scale_bema.sharding.shard import LazyShard, Shard

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def base_to_merge(saved: TrainerCheckpoint) -> tuple[list[LazyShard], ModelFormat]:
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
    return [LazyShard.of(*pair) for pair in frozen], format_for(
        model, tokenizer, merge_adapter=True
    )
