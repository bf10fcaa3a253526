"""The files that an export takes over from the folder that its model was loaded from.

Transformers 5 saves fewer files than a published model has, and converters, slow tokenizers and
processors read the others. None is copied in a form that contradicts the exported tokenizer.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from scale_bema.export import version4
from scale_bema.export.json_files import edited, settings_in

TEMPLATE_FOLDER = "additional_chat_templates"

# Patterns for names in lower case.
_SAVED = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", TEMPLATE_FOLDER)
_VOCABULARY = (
    *("tokenizer*", "vocab*", "*vocab.json", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("tekken.json", "bpe.codes", "dict.txt", "normalizer.json", "added_tokens.json"),
    *("special_tokens_map.json", "*.tokenizer", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
)
_OTHERS = (
    *("*processor*.json", "chat_template*", "*.jinja", "*.py"),
    *("licen[cs]e*", "*[-_.]licen[cs]e*", "notice*", "copying*"),
    *("*use[-_]policy*", "*usage[-_]policy*"),
)
_NEVER = ("zero_to_fp32.py", "*.safetensors", "*.bin", "*.pt", "*.pth", ".*")

HUB_PATTERNS = [case(p) for p in _SAVED + _VOCABULARY + _OTHERS for case in (str.lower, str.upper)]


def write_for(model: Any, tokenizer: Any, folder: Path) -> None:
    """Add `tokenizer`, or else the source's, and the source's other files."""
    config = getattr(model, "config", None)
    name = getattr(config, "_name_or_path", None)
    source, origin = local_folder(name, getattr(config, "_commit_hash", None)), None
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        origin = local_folder(getattr(inner, "name_or_path", None))
    if origin and origin != source:
        copy_tokenizer(origin, folder, is_origin=True)
    complete(folder, source, is_origin=origin == source)


def complete(folder: Path, source: Path | None, *, is_origin: bool = False) -> None:
    """Finish a folder that Transformers 5 wrote: add what it lacks, and what version 4 reads."""
    if source is not None:
        copy_tokenizer(source, folder, is_origin=is_origin)
        _copy_missing((p for p in _matching(source, _OTHERS) if p.name not in _SAVED), folder)
        _update_processor(source, folder)
    version4.amend(folder)


def local_folder(name: object, revision: str | None = None) -> Path | None:
    """A model's folder, or its snapshot in the Hub's cache. Nothing is downloaded."""
    if not name or not isinstance(name, str | Path):
        return None
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "tokenizer_config.json"):
        with suppress(ValueError):  # a name that no repository can have
            if isinstance(found := try_to_load_from_cache(str(name), file, revision=revision), str):
                return Path(found).parent
    return None


def tokenizer_files(folder: Path) -> list[Path]:
    return _matching(folder, _SAVED + _VOCABULARY)


def copy_tokenizer(source: Path, folder: Path, *, is_origin: bool = False) -> None:
    """Copy the tokenizer of `source`. If `folder` has one, only the other files of its vocabulary.

    `is_origin` says that it was loaded from `source`, for when the files cannot be compared.
    """
    if not any((folder / name).exists() for name in _SAVED):
        _copy_missing(tokenizer_files(source), folder)
        return
    theirs, ours = _vocabulary(source), _vocabulary(folder)
    if not (theirs.items() <= ours.items() if theirs and ours else is_origin):
        return
    _copy_missing((p for p in _matching(source, _VOCABULARY) if p.name not in _SAVED), folder)
    version4.restore_tokenizer_keys(source, folder)
    # Loaders let this file overrule tokenizer_config.json.
    saved = version4.tokenizer_settings(settings_in(folder / "tokenizer_config.json"))
    with edited(folder / "special_tokens_map.json") as tokens:
        for role in [role for role in tokens if _text(tokens[role]) != _text(saved.get(role))]:
            del tokens[role]
            if saved.get(role):
                tokens[role] = saved[role]


def _update_processor(source: Path, folder: Path) -> None:
    """Older loaders prefer these files to the ones that were saved, so they must agree."""
    parts = settings_in(folder / "processor_config.json")
    saved = {
        "preprocessor_config.json": parts.get("image_processor") or parts.get("feature_extractor"),
        "video_preprocessor_config.json": parts.get("video_processor"),
    }
    if (template := _template(folder)) not in (None, _template(source)):
        saved["chat_template.json"] = {"chat_template": template}
    for name, new in saved.items():
        if isinstance(new, dict):
            with edited(folder / name) as old:
                old |= {key: new[key] for key in old if key in new and not key.endswith("_type")}


def _template(folder: Path) -> object:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8", errors="replace")
    return settings_in(folder / "tokenizer_config.json").get("chat_template")


def _text(token: object) -> object:
    """A special token, or a list of them, without its options."""
    if isinstance(token, list):
        return sorted(map(str, map(_text, token))) or None
    return token.get("content") if isinstance(token, dict) else token


def _vocabulary(folder: Path) -> dict[str, int]:
    vocabulary = settings_in(folder / "tokenizer.json").get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
        return {token: number for number, (token, _) in enumerate(vocabulary)}
    return vocabulary


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    def matches(path: Path, some: Iterable[str]) -> bool:
        return any(fnmatch(path.name.lower(), pattern) for pattern in some)

    found = [p for p in sorted(folder.iterdir()) if matches(p, patterns) and not matches(p, _NEVER)]
    return [path for path in found if path.is_file() or path.name == TEMPLATE_FOLDER]


def _copy_missing(paths: Iterable[Path], folder: Path) -> None:
    """The copies are real and writable files, where a cache has read-only links."""
    for path in paths:
        if (target := folder / path.name).exists():
            continue
        if path.is_dir():
            shutil.copytree(path, target, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, target)
