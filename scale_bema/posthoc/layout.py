"""How a checkpoint's tensors become a model folder: their names there, and the files beside them.

`layout_of` uses the first of these that exists:

1. the config that `--hf_config` names, which must fit the tensors;
2. what the checkpoint records: our trainer's files, the state's export plan, or a folder's config;
3. a config.json that fits, in a checkpoint, in θ₀'s folder, in the run's folder or in its `bema/`;
4. the config that follows from Megatron's saved arguments;
5. nothing, which gives plain safetensors under the checkpoint's own names.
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
from scale_bema.export import libraries, megatron_tokenizer
from scale_bema.export.config_files import edited, settings_in, token_ids
from scale_bema.export.conversion import rearranged, to_disk_layout
from scale_bema.export.libraries import build_meta_model, check_known, meta_model
from scale_bema.export.megatron_tokenizer import SENTENCEPIECE, SentencePieceFiles
from scale_bema.export.model_format import MODEL, format_for
from scale_bema.export.peft_adapter import DIFFUSERS_LORA
from scale_bema.export.plan import ExportPlan
from scale_bema.export.source_files import (
    complete_folder,
    copy_model_files,
    local_folder,
    tokenizer_files,
)
from scale_bema.export.tensors import Tensors, first_row, placeholders_of, specs_of
from scale_bema.export.weights import Weights
from scale_bema.export.weights.base import kind_of
from scale_bema.export.weights.model_folder import fetch
from scale_bema.export.writer import main_dtype
from scale_bema.file_names import BEMA_MODEL, MODEL_FILES
from scale_bema.posthoc import megatron_names
from scale_bema.sharding.shard import LazyShard, Shard
from scale_bema.text import first_few

_CONFIG = "config.json"
_NO_CONFIG = "No config.json was found. If it is a Transformers model, name one with --hf_config."
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Layout:
    """The defaults give plain safetensors under the checkpoint's own names."""

    convert: Callable[[Tensors], Tensors] = dict
    write_files: Callable[[Path], object] = lambda folder: None
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config of the model or adapter."""
    stem: str = MODEL
    for_diffusers: bool = False
    notes: Sequence[str] = ()


def layout_of(
    weights: Weights, plan: ExportPlan | None, hf_config: str | None, others: Iterable[Path] = ()
) -> Layout:
    """`plan` comes from the checkpoint's BEMA state. `others` are the other checkpoints and θ₀."""
    if hf_config and weights.is_model_folder:
        raise InputError(f"--hf_config is for checkpoints without a config, unlike {weights.path}.")
    if hf_config:
        path = fetch(hf_config, weights=False)
        try:
            return _from_config(weights, path if path.is_file() else path / _CONFIG)
        except (InputError, UnsupportedError) as error:
            raise InputError(f"{error} Without --hf_config, its own names are kept.") from None

    if weights.kind == "trainer":
        return _from_trainer(weights)
    if plan:
        return _from_plan(weights, plan)
    if weights.kind == "safetensors":
        for_diffusers = (weights.path / DIFFUSERS_LORA).exists()
        plan = ExportPlan(source=weights.config.get("base_model_name_or_path"))
        write_files, _ = _file_writer(weights, plan)
        notes = [] if weights.config else [_NO_CONFIG]
        return Layout(dict, write_files, weights.config, weights.stem, for_diffusers, notes)

    why, run = _NO_CONFIG, weights.path.parent
    folders = [weights.path, *others, run, run / BEMA_MODEL]
    if run.name.startswith("checkpoint"):  # such as `checkpoints/`, which is inside the run
        folders.append(run.parent)
    for file in filter(Path.is_file, dict.fromkeys(folder / _CONFIG for folder in folders)):
        try:
            return _from_config(weights, file)
        except (InputError, UnsupportedError) as error:
            why = str(error)
    try:
        if plan := _plan_from_args(weights):
            return _from_plan(weights, plan)
    except InputError as error:
        why = str(error)
    return Layout(notes=[f"The result is plain safetensors under the checkpoint's names. {why}"])


def _from_trainer(weights: Weights) -> Layout:
    """Our trainer saves the export's files in its checkpoint, and how the tensors are renamed."""
    saved, files = TrainerCheckpoint.open(weights.path), weights.path / MODEL_FILES
    saved.check_model_files()
    if not weights.config:
        raise DamagedCheckpointError(f"The config in {files} is missing.")

    def convert(tensors: Tensors) -> Tensors:
        if renamed := saved.exported_as:
            return {name: t for key, t in tensors.items() if (name := renamed.get(key, key))}
        # No names are recorded where tensors are also split or joined.
        model = meta_model(settings_in(files / _CONFIG))
        return tensors if model is None else rearranged(model, tensors)

    def write_files(folder: Path) -> None:
        copy_model_files(files, folder)
        # The first release's checkpoints have only the files that Transformers saves.
        complete_folder(folder, initial_model(saved), assume_same=True)
        # Only that release's record lacks this key. Later trainers add the tokens themselves.
        if "batching" not in saved.state.meta["run"] and (files / "chat_template.jinja").exists():
            _stop_at_end_of_turn(folder)

    return Layout(convert, write_files, weights.config, weights.stem)


def initial_model(saved: TrainerCheckpoint) -> Path | None:
    """The `--model` of a run of our trainer, if it is on this machine."""
    return local_folder(saved.run.settings.get("model"))


def _stop_at_end_of_turn(folder: Path) -> None:
    """A base model's `eos_token_id` lacks the tokens with which its chat template ends a turn."""
    from transformers import AutoTokenizer

    from scale_bema.data.chat import ConversationFormat

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    stops = dict.fromkeys(ConversationFormat(tokenizer, with_tools=False, variables={}).stop_tokens)
    file = folder / "generation_config.json"
    with edited(file if file.exists() else folder / _CONFIG) as settings:
        known = token_ids(settings.get("eos_token_id"))
        if added := [t for t in stops if tokenizer.convert_tokens_to_ids(t) not in known]:
            settings["eos_token_id"] = known + tokenizer.convert_tokens_to_ids(added)
            warnings.warn(
                f"This checkpoint does not record whether its run trained on chats. In case it "
                f"did, the export's eos_token_id also has {', '.join(added)}.",
                stacklevel=2,
            )


def merged_layout(adapter: Weights) -> Layout:
    """For `--merge_adapter`. It loads the base model into host memory."""
    if adapter.kind != "trainer":
        raise InputError(
            "--merge_adapter is for the checkpoints of scale_bema's trainer. Export the adapter, "
            "and merge it with PEFT's `merge_and_unload`."
        )
    saved = TrainerCheckpoint.open(adapter.path)
    if (record := saved.run.lora) is None:
        raise InputError(f"{saved.path} is from a run without --lora: it has nothing to merge.")
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = saved.path / MODEL_FILES
    config = LoraConfig.from_pretrained(files)
    if not (source := config.base_model_name_or_path):
        raise InputError("The tiny default model is not saved. Use the run's merged/.")
    try:
        with libraries.restricted_kernels():
            model = AutoModelForCausalLM.from_pretrained(
                source,
                dtype=_DTYPES[saved.run.settings["precision"]],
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

    # The checkpoint has only a checksum of the base model's weights.
    stored = model.state_dict().keys() - saved.dtypes.keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    frozen = [(Shard.whole(name, t.shape), t.data) for name, t in tensors if name in stored]
    if trainer_state.base_checksum(frozen) != record["base_checksum"]:
        raise InputError(
            f"The weights of {source} are not those on which the adapters in {saved.path} were "
            f"trained."
        )

    tokenizer = AutoTokenizer.from_pretrained(files, trust_remote_code=False)
    base = {shard.key: LazyShard.of(shard, values) for shard, values in frozen}
    merged = format_for(model, tokenizer, merge_adapter=True)
    dtype = main_dtype(specs_of(base).values())
    return Layout(
        lambda trained: merged.convert(base | trained),
        lambda folder: merged.write_extras(folder, dtype),
    )


def _from_plan(weights: Weights, plan: ExportPlan) -> Layout:
    if plan.refusal:
        raise UnsupportedError(f"The model in {weights.path} cannot be exported. {plan.refusal}")
    convert: Callable[[Tensors], Tensors] = dict if weights.is_model_folder else plan.convert
    if plan.config and megatron_names.used_in(weights.tensors):
        convert = partial(megatron_names.to_hf, transformers_config(plan.config))
    write_files, notes = _file_writer(weights, plan)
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
    return ExportPlan(files={_CONFIG: config_from_args(args, weights.path).to_json_string()})


def _from_config(weights: Weights, file: Path) -> Layout:
    """Raises if `file` describes another model."""
    if not isinstance((config := settings_in(file)).get("model_type"), str):
        raise InputError(f"{file} cannot be read as a model's config, with a model_type.")
    config = _with_architectures(config)
    notes = [f"The result is a Hugging Face folder, with the config {file}."]
    convert: Callable[[Tensors], Tensors] = dict
    try:
        skeleton = _skeleton(config)
        if megatron_names.used_in(weights.tensors):
            convert = partial(megatron_names.to_hf, transformers_config(config))
            if args := _saved_args(weights):
                megatron_names.check_args(vars(args), skeleton.config)
            else:
                notes.append("The run saved no arguments, so only shapes were compared with it.")
        elif skeleton is None:
            notes.append("Its class is not installed, so the tensors were not compared with it.")
        else:
            prefix = _wrapper_prefix(skeleton, weights.tensors)
            convert = partial(_inner_model, skeleton, prefix, weights.buffers or ())
            if outside := [key for key in weights.tensors if not key.startswith(prefix)]:
                notes.append(f"Left out, as no part of that model: {first_few(outside, 3)}.")
        convert(weights.tensors)  # compares the names and shapes
    except (InputError, UnsupportedError) as error:
        raise InputError(f"{file} does not fit {weights.path}. {error}") from None

    files = {_CONFIG: json.dumps(config, indent=2) + "\n"}
    if (generation := file.with_name("generation_config.json")).is_file():
        files[generation.name] = generation.read_text(encoding="utf-8")
    write_files, more = _file_writer(weights, ExportPlan(files=files, source=str(file.parent)))
    return Layout(convert, write_files, config, notes=notes + more)


def _with_architectures(config: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in `architectures`, which a config saved alone lacks, and undo FSDP2's renaming."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    classes = config.get("architectures") or [
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    ]
    return {**config, "architectures": [str(c).removeprefix("FSDP") for c in classes if c]}


def _skeleton(config: Mapping[str, Any]) -> Any:
    """The model without weights, or None if it needs code or a package that is not here."""
    from transformers import CONFIG_MAPPING

    def refusal(error: Exception) -> InputError:
        return InputError(f"Transformers refuses it: {' '.join(repr(error).split())}")

    try:
        if config["model_type"] in CONFIG_MAPPING:
            CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
    except Exception as error:  # each model validates its own settings
        raise refusal(error) from None
    try:
        return build_meta_model(config)
    except (ImportError, OSError):  # a package or a kernel, which the user may have elsewhere
        return None
    except Exception as error:
        if "auto_map" in config:  # its own code may take what Transformers' class does not
            return None
        raise refusal(error) from None


def transformers_config(config: Mapping[str, Any]) -> Any:
    """The contents of a config.json as an object, with the defaults of its class."""
    if (skeleton := meta_model(_with_architectures(config))) is None:
        raise InputError("Transformers does not know the config's model.")
    return skeleton.config


def _wrapper_prefix(skeleton: Any, tensors: Tensors) -> str:
    """The attribute under which a wrapper, such as a LightningModule, holds the model."""
    for parameters in _parameters(skeleton):
        name = next(iter(parameters))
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
    """The parameters as in memory, and as on disk. Transformers 4 had the latter in memory too."""
    in_memory = placeholders_of(dict(skeleton.named_parameters()))
    return in_memory, to_disk_layout(skeleton, in_memory)


def _inner_model(skeleton: Any, prefix: str, buffers: Collection[str], tensors: Tensors) -> Tensors:
    """The tensors under `prefix`, as `skeleton` would save them. Raises unless they fit it."""
    model = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    in_memory, on_disk = _parameters(skeleton)
    wanted = on_disk if on_disk.keys() <= model.keys() else in_memory
    for key, (shard, *_) in wanted.items():
        if key not in model:
            raise InputError(f"The checkpoint has no {key}.")
        if (shape := model[key].shard.shape) != shard.shape:
            raise InputError(f"The checkpoint's {key} has shape {shape}, not {shard.shape}.")

    # A tied tensor is stored once. Its values are compared, since `to_empty` can undo a tie.
    for name, source in skeleton.all_tied_weights_keys.items():
        if name in model and source in model:
            one, other = model[name], model[source]
            same_shape = one.shard.shape == other.shard.shape
            if same_shape and first_row(one).equal(first_row(other)):
                del model[name]

    # Earlier releases of Transformers saved more buffers, which loading ignores.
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


def _file_writer(weights: Weights, plan: ExportPlan) -> tuple[Callable[[Path], object], list[str]]:
    """A function that writes the plan's files and a tokenizer, and a note if there is none."""
    args, source = _saved_args(weights), local_folder(plan.source)
    notes = []
    folders = [weights.path / "tokenizer", weights.path]  # the first is Megatron's
    folders = [folder for folder in folders if folder.is_dir() and tokenizer_files(folder)]
    sentencepiece = None
    if getattr(args, "tokenizer_type", None) in SENTENCEPIECE:
        folders = []  # its bare model file would load as another tokenizer
        if plan.config and (file := megatron_tokenizer.find(args, weights.path)):
            try:
                sentencepiece = SentencePieceFiles(file, args, transformers_config(plan.config))
            except InputError as cause:
                notes.append(f"The result has no tokenizer. {cause}")
    if plan.source and not source and not folders:
        notes.append(f"The result has no tokenizer: {plan.source} is not on this machine.")

    def write(folder: Path) -> None:
        if weights.is_model_folder:
            copy_model_files(weights.path, folder)
        for name, text in plan.files.items():
            (folder / Path(name).name).write_text(text, encoding="utf-8")
        if sentencepiece:
            sentencepiece.save_pretrained(folder)
        for source_folder in (*folders, source):
            complete_folder(folder, source_folder)

    return write, notes


def _saved_args(weights: Weights) -> Any:
    """The arguments of a Megatron run, or None."""
    is_of_megatron_fsdp = weights.kind == "store" and kind_of(weights.path) == "dcp"
    if weights.kind != "megatron" and not is_of_megatron_fsdp:
        return None
    from scale_bema.export.weights import megatron

    return megatron.saved_args(weights.path)
