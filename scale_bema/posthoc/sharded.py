"""Opening a run's folders, so that a sharded checkpoint reads like a model folder."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError, InputError, UnsupportedError
from scale_bema.export.json_files import settings_in
from scale_bema.export.model_format import ADAPTER, MODEL
from scale_bema.export.reader import ModelFolder
from scale_bema.export.source_files import complete, copy_model_files
from scale_bema.export.tensors import Tensors, lazy, spec_of
from scale_bema.file_names import BEMA_MODEL, MODEL_FILES
from scale_bema.posthoc.formats.contents import Contents
from scale_bema.posthoc.formats.detect import Shards, find_shards
from scale_bema.sharding.shard import LazyShard, TensorSpec
from scale_bema.text import first_few


@dataclass(frozen=True)
class ReadOptions:
    """The flags for sharded checkpoints."""

    allow_pickle: bool = False
    hf_config: str | None = None
    model_key: str | None = None


class ShardedCheckpoint:
    """It has the methods of a `ModelFolder`."""

    def __init__(self, folder: Path, shards: Shards, options: ReadOptions) -> None:
        shards.check_allowed(options.allow_pickle)
        self.folder, self.shards = folder, shards
        self.contents = _read(shards, options.model_key)
        self.tensors = self.contents.tensors
        adapter_config = folder / MODEL_FILES / "adapter_config.json"  # of the trainer's --lora
        self.is_adapter = adapter_config.is_file()
        self.stem = ADAPTER if self.is_adapter else MODEL
        self.config = settings_in(adapter_config)
        self.config_file: Path | None = None
        for key, tensor in self.tensors.items():
            if tensor.dtype not in DTYPE_CODES:
                raise CheckpointError(f"{folder} has {key} in {tensor.dtype}, which is not read.")

    def specs(self) -> dict[str, TensorSpec]:
        return {key: spec_of(tensor) for key, tensor in self.tensors.items()}

    def piece(self, key: str) -> LazyShard:
        return lazy(key, spec_of(self.tensors[key]), self.tensors[key].read)

    def convert(self, conversion: Callable[[Tensors], Tensors]) -> None:
        self.tensors = conversion(self.tensors)

    def copy_extras(self, target: Path) -> None:
        """The config, and the tokenizer and model code that are beside it."""
        if self.is_adapter:
            copy_model_files(self.folder / MODEL_FILES, target)
        if self.config_file is None:
            return
        source = self.config_file.parent
        (target / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        if (generation := source / "generation_config.json").is_file():
            shutil.copyfile(generation, target / generation.name)
        # The first is where Megatron's `pretrain` saves a Hugging Face tokenizer.
        for folder in filter(Path.is_dir, (self.folder / "tokenizer", source)):
            complete(target, folder)


Folder = ModelFolder | ShardedCheckpoint


def open_folder(folder: Path, options: ReadOptions) -> Folder:
    shards = find_shards(folder)
    return ShardedCheckpoint(folder, shards, options) if shards else ModelFolder(folder)


def _read(shards: Shards, model_key: str | None) -> Contents:
    # Importing DCP takes seconds, which a run with safetensors should not wait for.
    from scale_bema.posthoc.formats import dcp, trainer, zero

    if shards.kind == "dcp":
        contents = dcp.read(shards.folder, model_key)
    else:
        contents = (zero if shards.kind == "zero" else trainer).read(shards.folder)
    if not model_key:
        return contents
    prefix = f"{model_key.removesuffix('.')}."
    tensors = {
        k.removeprefix(prefix): t for k, t in contents.tensors.items() if k.startswith(prefix)
    }
    if not tensors:
        raise InputError(
            f"{shards.folder} has no tensor under --model_key {model_key}. It has "
            f"{first_few(contents.tensors, 3)}."
        )
    buffers = {key.removeprefix(prefix) for key in contents.buffers}
    return replace(contents, tensors=tensors, buffers=buffers)


def choose_layout(
    folders: Sequence[Folder], options: ReadOptions, say: Callable[[str], None]
) -> None:
    """Give the sharded ones Hugging Face's names if a config fits them. The newest comes last."""
    sharded = [folder for folder in folders if isinstance(folder, ShardedCheckpoint)]
    if not sharded:
        if options.hf_config or options.model_key:
            raise InputError("--hf_config and --model_key are for sharded checkpoints only.")
        return
    from scale_bema.posthoc.formats import megatron, trainer
    from scale_bema.posthoc.hf_layout import HuggingFaceLayout

    newest = sharded[-1]
    say(f"Reading {newest.contents.description}.")
    if newest.shards.kind == "trainer" and (newest.is_adapter or not options.hf_config):
        trainer.check_model_files(newest.shards.folder)
    if newest.is_adapter:
        return
    given = HuggingFaceLayout.find(options.hf_config) if options.hf_config else None
    why = "no config.json was found. If it is a Transformers model, name one with --hf_config"
    for file in [given.file] if given else _config_files(folders):
        try:
            layout = given or HuggingFaceLayout(file)
            tensors = layout.convert(newest.contents)
        except (InputError, UnsupportedError) as error:
            why = f"{file} does not fit {newest.folder}. {str(error).removesuffix('.')}"
            if given:
                raise InputError(f"{why}. Without --hf_config, its own names are kept.") from None
            continue
        for folder in sharded:
            try:
                folder.tensors = tensors if folder is newest else layout.convert(folder.contents)
            except InputError as error:
                raise CheckpointError(f"{folder.folder} does not match {file}. {error}") from None
            folder.config, folder.config_file = layout.config, file
        say(f"The result is a Hugging Face folder, with the config {file}.")
        if layout.skeleton is None:
            say("Transformers cannot build that model, so the tensors were not compared with it.")
        contents = newest.contents
        if isinstance(contents, megatron.MegatronContents) and not megatron.saved_args(contents):
            say("The run's arguments cannot be read, so only shapes were compared with the config.")
        if layout.left_out:
            say(f"Left out, as no part of that model: {first_few(layout.left_out, 3)}.")
        return
    for folder in sharded[:-1]:
        if isinstance(folder.contents, megatron.MegatronContents):
            folder.tensors = megatron.padded_like(folder.tensors, newest.specs())
    say(f"The result is plain safetensors under the checkpoint's own names: {why}.")


def _config_files(folders: Sequence[Folder]) -> Iterable[Path]:
    """The likeliest first: the last checkpoint's, another folder's, and then the run's."""
    last = folders[-1].folder
    homes = [last / MODEL_FILES, last, *(folder.folder for folder in reversed(folders))]
    homes += [last.parent, last.parent / BEMA_MODEL]
    if last.parent.name.startswith("checkpoint"):
        homes.append(last.parent.parent)
    return filter(Path.is_file, dict.fromkeys(home / "config.json" for home in homes))
