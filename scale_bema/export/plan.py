"""How to export a model, as JSON.

A saved state keeps this plan, so that `scale-bema export` can do without the model.
"""

import json
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from scale_bema.errors import ScaleBemaError, UnsupportedError
from scale_bema.export import source_files
from scale_bema.export.libraries import check_loadable, meta_model
from scale_bema.export.model_format import ADAPTER, MODEL, library_format
from scale_bema.export.tensors import Tensors, aliases, placeholders_of, specs_of
from scale_bema.export.writer import main_dtype
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.names import first_names, named_tensors

_CONFIGS = ("config", "generation_config", "peft_config")


@dataclass(frozen=True)
class ExportPlan:
    """A tensor that is not listed keeps its name, so one pipeline stage's plan serves them all."""

    stem: str = MODEL
    ties: dict[str, str] = field(default_factory=dict)
    """Maps the other names of a tied tensor to its first name."""
    renamed: dict[str, list[str]] = field(default_factory=dict)
    """A tensor's names in the files, if they differ from its own. An empty list drops it."""
    rearranges: bool = False
    """Whether Transformers also splits or joins tensors. Its class must then do the renaming."""
    untrained: list[str] = field(default_factory=list)
    """The frozen weights and buffers in the export, which the checkpoint has to supply."""
    files: dict[str, str] = field(default_factory=dict)
    """The configs and any code, by name."""
    source: str | None = None
    """The folder or Hub name that the model was loaded from, which has its tokenizer."""
    diffusers_lora: bool = False
    refusal: str | None = None
    """Why this model cannot be exported, if it cannot."""

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.json, or of adapter_config.json for an adapter."""
        name = "adapter_config.json" if self.stem == ADAPTER else "config.json"
        return json.loads(self.files.get(name, "{}"))

    def convert(self, tensors: Tensors) -> Tensors:
        """Convert any of the model's state dict tensors to those in the files."""
        firsts = {key: tensor for key, tensor in tensors.items() if key not in self.ties}
        if not self.rearranges:
            return {name: t for key, t in firsts.items() for name in self.renamed.get(key, [key])}
        if (skeleton := meta_model(self.config)) is None:
            raise UnsupportedError(
                f"This Transformers cannot build a {self.config.get('architectures')}, whose class "
                f"splits or joins tensors as it saves."
            )
        return library_format(skeleton, ()).convert(firsts)


_plan_cache: WeakKeyDictionary[Adapter, tuple[object, ExportPlan]] = WeakKeyDictionary()
"""Each model's newest plan and its inputs. Planning builds the model's class, which is slow."""


def plan_for(adapter: Adapter) -> ExportPlan:
    """Makes no collective call and never raises, so a model that cannot be exported still saves."""
    model = adapter.exported_model
    trained = [shard.key for shards in adapter.shards for shard in shards]
    try:
        inputs = trained, [repr(getattr(model, name, None)) for name in _CONFIGS]
        if adapter not in _plan_cache or _plan_cache[adapter][0] != inputs:
            with warnings.catch_warnings(action="ignore"):  # the export itself will warn
                _plan_cache[adapter] = inputs, _plan(model, trained)
        return _plan_cache[adapter][1]
    except Exception as error:  # from any library that writes the model's files
        return ExportPlan(refusal=str(error) if isinstance(error, ScaleBemaError) else repr(error))


def _plan(model: Any, trained: Collection[str]) -> ExportPlan:
    check_loadable(model, trained)
    model_format = library_format(model, trained)
    tensors = named_tensors(model) if isinstance(model, nn.Module) else {}
    firsts = first_names(tensors)
    before = placeholders_of(firsts)
    # A tensor that is only renamed keeps its `read`. Any other result is listed under None.
    keys = {id(tensor.read): key for key, tensor in before.items()}
    names = defaultdict(list)
    for name, tensor in model_format.convert(before).items():
        names[keys.get(id(tensor.read))].append(name)
    rearranges = None in names

    with tempfile.TemporaryDirectory() as folder:
        model_format.write_extras(Path(folder), main_dtype(specs_of(before).values()))
        source_files.drop_credentials(Path(folder))
        files = {file.name: file.read_text("utf-8") for file in sorted(Path(folder).glob("*.*"))}
    source = getattr(getattr(model, "config", None), "_name_or_path", None) or None
    if source and Path(source).is_dir():
        source = Path(source).absolute()
    exported = [key for key in firsts if rearranges or names[key]]
    return ExportPlan(
        model_format.stem,
        ties={name: same[0] for same in aliases(tensors) for name in same[1:]},
        renamed={} if rearranges else {key: names[key] for key in firsts if names[key] != [key]},
        rearranges=rearranges,
        untrained=[key for key in exported if not firsts[key].requires_grad],
        files=files,
        source=source and str(source),
        diffusers_lora=model_format.diffusers_lora,
    )
