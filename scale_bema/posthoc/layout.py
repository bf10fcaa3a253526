"""How a checkpoint's tensors become a model folder: their names there, and the files beside them.

A checkpoint that tells is believed. For any other, a config.json is looked for and checked.
"""

import copy
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import trainer_state
from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import DamagedCheckpointError, InputError, UnsupportedError
from scale_bema.export import libraries
from scale_bema.export.config_files import edited, settings_in, token_ids
from scale_bema.export.conversion import rearranged, to_disk_layout
from scale_bema.export.libraries import check_known, meta_model
from scale_bema.export.megatron_tokenizer import SENTENCEPIECE, SentencePieceFiles
from scale_bema.export.megatron_tokenizer import find as find_tokenizer
from scale_bema.export.model_format import MODEL, ModelFormat, format_for
from scale_bema.export.peft_adapter import DIFFUSERS_LORA
from scale_bema.export.plan import ExportPlan
from scale_bema.export.source_files import complete, copy_model_files, local_folder, tokenizer_files
from scale_bema.export.tensors import Tensors, live_spec, placeholders, start_alike
from scale_bema.export.weights import Weights
from scale_bema.export.weights.base import kind_of
from scale_bema.export.weights.model_folder import fetch
from scale_bema.file_names import BEMA_MODEL, MODEL_FILES
from scale_bema.posthoc import megatron_names
from scale_bema.sharding.shard import LazyShard, Shard
from scale_bema.text import first_few

# JOINED posthoc.trainer:
# What only our trainer's checkpoints record: the export's names and files, and a LoRA's base.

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
        with libraries.restricted():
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
    if trainer_state.checksum(frozen) != record["base_checksum"]:
        raise InputError(
            f"The weights of {source} are not those on which the adapters in {saved.path} were "
            f"trained."
        )
    tokenizer = AutoTokenizer.from_pretrained(files, trust_remote_code=False)
    base = {shard.key: LazyShard.of(shard, values) for shard, values in frozen}
    return base, format_for(model, tokenizer, merge_adapter=True)


# JOINED posthoc.layout:
# How a checkpoint's tensors become a model folder: their names there, and the files beside them.
#
# A checkpoint that tells is believed. For any other, a config.json is looked for and checked.

CONFIG = "config.json"
_NO_CONFIG = "No config.json was found. If it is a Transformers model, name one with --hf_config."


@dataclass(frozen=True)
class Layout:
    """The defaults give plain safetensors under the checkpoint's own names."""

    convert: Callable[[Tensors], Tensors] = dict
    write_files: Callable[[Path], object] = lambda folder: None
    config: Mapping[str, Any] = field(default_factory=dict)
    """That of the model or adapter."""
    stem: str = MODEL
    for_diffusers: bool = False
    notes: Sequence[str] = ()


def layout_of(
    weights: Weights, plan: ExportPlan | None, hf_config: str | None, homes: Iterable[Path] = ()
) -> Layout:
    """`plan` is that of the checkpoint's state. `homes` are more folders that may have a config."""
    if hf_config and weights.is_model_folder:
        raise InputError(f"--hf_config is for checkpoints without a config, unlike {weights.path}.")
    if hf_config:
        path = fetch(hf_config, weights=False)
        try:
            return _fitted(weights, path if path.is_file() else path / CONFIG)
        except (InputError, UnsupportedError) as error:
            raise InputError(f"{error} Without --hf_config, its own names are kept.") from None
    if weights.kind == "trainer":
        return _of_trainer(weights)
    if plan:
        return _planned(weights, plan)
    if weights.kind == "safetensors":
        for_diffusers = (weights.path / DIFFUSERS_LORA).exists()
        plan = ExportPlan(source=weights.config.get("base_model_name_or_path"))
        write_files, _ = _files(weights, plan)
        notes = [] if weights.config else [_NO_CONFIG]
        return Layout(dict, write_files, weights.config, weights.stem, for_diffusers, notes)
    why = _NO_CONFIG
    for file in _config_files(weights.path, homes):
        try:
            return _fitted(weights, file)
        except (InputError, UnsupportedError) as error:
            why = str(error)
    try:
        if plan := _plan_from_args(weights):
            return _planned(weights, plan)
    except InputError as error:
        why = str(error)
    return Layout(notes=[f"The result is plain safetensors under the checkpoint's names. {why}"])


def _of_trainer(weights: Weights) -> Layout:
    saved = TrainerCheckpoint.open(weights.path)
    saved.check_model_files()
    if not weights.config:
        raise DamagedCheckpointError(f"The config in {weights.path / MODEL_FILES} is missing.")
    convert, write_files = (
        partial(convert_trainer_names, saved),
        partial(write_trainer_files, saved),
    )
    return Layout(convert, write_files, weights.config, weights.stem)


def _planned(weights: Weights, plan: ExportPlan) -> Layout:
    if plan.refusal:
        raise UnsupportedError(f"The model in {weights.path} cannot be exported. {plan.refusal}")
    convert: Callable[[Tensors], Tensors] = dict if weights.is_model_folder else plan.convert
    if plan.config and megatron_names.used_in(weights.tensors):
        convert = partial(megatron_names.to_hf, transformers_config(plan.config))
    write_files, notes = _files(weights, plan)
    return Layout(convert, write_files, plan.config, plan.stem, plan.diffusers_lora, notes)


def _plan_from_args(weights: Weights) -> ExportPlan | None:
    """For a run of `pretrain_gpt --bema` whose state is too old to have a plan."""
    args = _saved_args(weights)
    if not (getattr(args, "bema", False) and getattr(args, "bema_hf_export", True)):
        return None
    try:
        from scale_bema.engines.megatron.hf_config import config_from_args
    except ImportError as error:
        raise InputError(
            f"Its config follows from its flags only with Megatron: {error}."
        ) from None
    return ExportPlan(files={CONFIG: config_from_args(args, weights.path).to_json_string()})


def _fitted(weights: Weights, file: Path) -> Layout:
    """Raises if `file` describes another model."""
    config = _read_config(file)
    skeleton = meta_model(config)
    notes = [f"The result is a Hugging Face folder, with the config {file}."]
    convert: Callable[[Tensors], Tensors] = dict
    try:
        if megatron_names.used_in(weights.tensors):
            convert = partial(megatron_names.to_hf, transformers_config(config))
            if args := _saved_args(weights):
                megatron_names.check_args(vars(args), skeleton.config)
            else:
                notes.append("The run saved no arguments, so only shapes were compared with it.")
        elif skeleton is None:
            _check_values(config)
            notes.append("That class cannot be built, so the tensors were not compared with it.")
        else:
            prefix = _prefix(skeleton, weights.tensors)
            convert = partial(_inner_model, skeleton, prefix, weights.buffers or ())
            if outside := [key for key in weights.tensors if not key.startswith(prefix)]:
                notes.append(f"Left out, as no part of that model: {first_few(outside, 3)}.")
        convert(weights.tensors)
    except (InputError, UnsupportedError) as error:
        raise InputError(f"{file} does not fit {weights.path}. {error}") from None

    files = {CONFIG: json.dumps(config, indent=2) + "\n"}
    if (generation := file.with_name("generation_config.json")).is_file():
        files[generation.name] = generation.read_text(encoding="utf-8")
    write_files, more = _files(weights, ExportPlan(files=files, source=str(file.parent)))
    return Layout(convert, write_files, config, notes=notes + more)


def _files(weights: Weights, plan: ExportPlan) -> tuple[Callable[[Path], object], list[str]]:
    """What writes the plan's files and a tokenizer, and a note if that cannot be had."""
    args, source, notes = _saved_args(weights), local_folder(plan.source), []
    homes = [weights.path / "tokenizer", weights.path]  # the first is Megatron's
    homes = [home for home in homes if home.is_dir() and tokenizer_files(home)]
    sentencepiece = None
    if getattr(args, "tokenizer_type", None) in SENTENCEPIECE:
        homes = []  # its bare model file would load as another tokenizer
        if plan.config and (file := find_tokenizer(args, weights.path)):
            try:
                sentencepiece = SentencePieceFiles(file, args, transformers_config(plan.config))
            except InputError as cause:
                notes.append(f"The result has no tokenizer. {cause}")
    if plan.source and not source and not homes:
        notes.append(f"The result has no tokenizer: {plan.source} is not on this machine.")

    def write(folder: Path) -> None:
        if weights.is_model_folder:
            copy_model_files(weights.path, folder)
        for name, text in plan.files.items():
            (folder / Path(name).name).write_text(text, encoding="utf-8")
        if sentencepiece:
            sentencepiece.save_pretrained(folder)
        for home in (*homes, source):
            complete(folder, home)

    return write, notes


def _saved_args(weights: Weights) -> Any:
    is_of_megatron_fsdp = weights.kind == "store" and kind_of(weights.path) == "dcp"
    if weights.kind != "megatron" and not is_of_megatron_fsdp:
        return None
    from scale_bema.export.weights import megatron

    return megatron.saved_args(weights.path)


def transformers_config(config: Mapping[str, Any]) -> Any:
    if (skeleton := meta_model(_with_class(config))) is None:
        raise InputError("Transformers does not know the config's model.")
    return skeleton.config


def _config_files(checkpoint: Path, others: Iterable[Path]) -> Iterable[Path]:
    """The likeliest first: the checkpoint's, another folder's, and then the run's."""
    homes = [checkpoint, *others, checkpoint.parent, checkpoint.parent / BEMA_MODEL]
    if checkpoint.parent.name.startswith("checkpoint"):
        homes.append(checkpoint.parent.parent)
    return filter(Path.is_file, dict.fromkeys(home / CONFIG for home in homes))


def _read_config(file: Path) -> dict[str, Any]:
    if not isinstance((config := settings_in(file)).get("model_type"), str):
        raise InputError(f"{file} cannot be read as a model's config, with a model_type.")
    return _with_class(config)


def _check_values(config: Mapping[str, Any]) -> None:
    """Raise if Transformers knows the model's type and could not load a folder with this config."""
    from transformers import CONFIG_MAPPING

    if config["model_type"] in CONFIG_MAPPING:
        try:
            CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
        except Exception as error:  # each model validates its own settings
            raise InputError(f"Transformers refuses it: {' '.join(str(error).split())}") from None


def _with_class(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that was saved without its model names no class, and FSDP2 changes the name."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    classes = config.get("architectures") or [
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    ]
    return {**config, "architectures": [str(c).removeprefix("FSDP") for c in classes if c]}


def _prefix(skeleton: Any, tensors: Tensors) -> str:
    """The attribute under which a wrapper, such as a LightningModule, holds the model."""
    for name in (next(iter(names)) for names in _parameters(skeleton)):
        prefixes = [key.removesuffix(name) for key in tensors if f".{key}".endswith(f".{name}")]
        if len(prefixes) > 1 and "" not in prefixes:
            raise InputError(
                f"The checkpoint has such a model under each of {', '.join(map(repr, prefixes))}: "
                f"choose one with --model_key."
            )
        if prefixes:
            return min(prefixes)
    return ""


def _parameters(skeleton: Any) -> tuple[Tensors, Tensors]:
    """Under their names in memory, and on disk. Transformers 4 had the latter in memory."""
    in_memory = placeholders({key: live_spec(p) for key, p in skeleton.named_parameters()})
    return in_memory, to_disk_layout(skeleton, in_memory)


def _inner_model(skeleton: Any, prefix: str, buffers: Collection[str], tensors: Tensors) -> Tensors:
    model = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    in_memory, on_disk = _parameters(skeleton)
    wanted = on_disk if on_disk.keys() <= model.keys() else in_memory
    for key, (shard, *_) in wanted.items():
        if key not in model:
            raise InputError(f"The checkpoint has no {key}.")
        if (shape := model[key].shard.shape) != shard.shape:
            raise InputError(f"The checkpoint's {key} has shape {shape}, not {shard.shape}.")
    # A tie that the config declares may have been lost in training, as `to_empty` loses it.
    for name, source in skeleton.all_tied_weights_keys.items():
        if {name, source} <= model.keys() and start_alike(model[name], model[source]):
            del model[name]
    # Earlier releases of Transformers saved more buffers, which a load passes over.
    endings = [rf"\.{name.rpartition('.')[2]}$" for name, _ in skeleton.named_buffers()]
    harmless = [*endings, *(skeleton._keys_to_ignore_on_load_unexpected or ())]
    trained = [
        key
        for key, tensor in model.items()
        if tensor.dtype.is_floating_point and prefix + key not in buffers
        if not any(re.search(pattern, key) for pattern in harmless)
    ]
    check_known(trained, {*wanted, *skeleton.state_dict()}, type(skeleton).__name__)
    return model if wanted is on_disk else rearranged(skeleton, model)
