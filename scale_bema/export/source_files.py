"""The files that an export takes over from the folder that its model was loaded from.

Transformers 5 saves fewer files than a published model has, and converters, slow tokenizers and
processors read the others. None is copied in a form that contradicts the exported tokenizer.

An export gets shared, and the source folder may also hold its owner's notes and scripts. So the
patterns are narrow, the only code copied is what the configs name and what that imports, and no
secret is copied.
"""

import filecmp
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.export import config_files
from scale_bema.export.config_files import edited, settings_in
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.provenance.randomness import has_random_part
from scale_bema.provenance.rules import is_code, syntax_of
from scale_bema.provenance.secrets import find_secrets, is_password_name, redact

CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
TEMPLATE_FOLDER = "additional_chat_templates"

# Patterns for file names in lower case. The first are what Transformers 5 saves of a tokenizer.
_SAVED = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", TEMPLATE_FOLDER)
_VOCABULARY = (
    *("tokenizer.model.v*[0-9]", "tokenizer.*.json", "vocab.txt", "vocab.bpe", "vocab-???.json"),
    *("*vocab.json", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.tokenizer"),
    *("tekken.json", "bpe.codes", "dict.txt", "normalizer.json", "added_tokens.json"),
    *("special_tokens_map.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
)
_PROCESSOR = ("*processor_config.json", "chat_template.json", "*chat_template*.jinja")
_LICENCES = (
    *("licen[cs]e*", "*[-_.]licen[cs]e*", "notice*", "copying*"),
    *("*use[-_]policy*", "*usage[-_]policy*"),
)
# The word must end the name or be in capitals, so that `license_server.txt` does not match.
_LICENCE_TITLE = re.compile(
    r"(?i:licen[cs]es?|notices?|copying|policy)[\d_.v-]*$|LICEN|NOTICE|COPYING|POLICY"
)
_DOCUMENTS = (".txt", ".md", ".rst", ".pdf", ".html", ".docx")

_FETCHED = (*_SAVED, *_VOCABULARY, *_PROCESSOR, *_LICENCES, "*.py")
HUB_PATTERNS = [case(pattern) for pattern in _FETCHED for case in (str.lower, str.upper)]
"""What to download of a model on the Hub, besides its config and weights."""

# The code that Transformers looks for without a config naming it.
_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
# A class in another repository is written `owner/name--module.Class`, and is fetched from there.
_OWN_CLASS = re.compile(r"(?!.*--)(\w[\w/-]*)\.\w+")
_RELATIVE_IMPORT = re.compile(r"(?m)^[ \t]*from\s+\.(\w[\w.]*)?\s+import\s+(\([^()]*|.*)")
# A tokenizer's class names its own files, as in `{"vocab_file": "words.txt"}`.
_VOCABULARY_NAME = re.compile(r"""(?:vocab|merges)_file["']:\s*["'](\w[\w.-]*)(?<!\.json)["']""")


def write_source_files(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save `tokenizer` if there is one, and copy what else `folder` lacks from the source."""
    config = getattr(model, "config", None)
    name = getattr(config, "_name_or_path", None)
    source = local_folder(name, getattr(config, "_commit_hash", None))
    tokenizer_source = None
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        tokenizer_source = local_folder(getattr(inner, "name_or_path", None))
    if tokenizer_source and tokenizer_source != source:
        copy_tokenizer(tokenizer_source, folder, assume_same=True)
    complete_folder(folder, source, assume_same=tokenizer_source == source)


def complete_folder(folder: Path, source: Path | None, *, assume_same: bool = False) -> None:
    """Finish a folder that Transformers 5 wrote: add what it lacks, and what version 4 reads.

    `assume_same` is as in `copy_tokenizer`.
    """
    if source is not None:
        copy_tokenizer(source, folder, assume_same=assume_same)
        _copy_missing((p for p in _processor_and_licences(source) if p.name not in _SAVED), folder)
        _update_processor(source, folder)
        _drop_unneeded_scripts(source, folder)
    _copy_code(source, folder)
    config_files.add_version4_settings(folder)
    drop_credentials(folder)


def copy_model_files(source: Path, folder: Path, extras: Iterable[Path] = ()) -> None:
    """Copy the files of the model in `source`, except its weights, over those in `folder`.

    `extras` are further files in `source`. They are copied unless they are code or hold a secret.
    """
    own = [*_matching(source, CONFIGS), *tokenizer_files(source), *_processor_and_licences(source)]
    own += needed_code(source).values()
    harmless = [p for p in extras if p not in own and not is_code(p.name) and _has_no_secret(p)]
    for path in (*own, *harmless):
        _copy(path, folder / path.relative_to(source))
    _drop_unneeded_scripts(source, folder)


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


def copy_tokenizer(source: Path, folder: Path, *, assume_same: bool = False) -> None:
    """Copy the tokenizer of `source`. If `folder` has the same one, add just the files it lacks.

    `assume_same` decides whether they are the same if either has no tokenizer.json to compare.
    """
    if not any((folder / name).exists() for name in _SAVED):
        _copy_missing(tokenizer_files(source), folder)
        return
    theirs, ours = _vocabulary(source), _vocabulary(folder)
    is_same_tokenizer = theirs.items() <= ours.items() if theirs and ours else assume_same
    if not is_same_tokenizer:
        return
    _copy_missing((p for p in _matching(source, _VOCABULARY) if p.name not in _SAVED), folder)
    config_files.restore_tokenizer_keys(source, folder)
    # Loaders let this file overrule tokenizer_config.json.
    saved = config_files.version4_tokenizer_settings(settings_in(folder / "tokenizer_config.json"))
    with edited(folder / "special_tokens_map.json") as tokens:
        for role, token in list(tokens.items()):
            if _token_text(token) != _token_text(saved.get(role)):
                del tokens[role]
                if saved.get(role):
                    tokens[role] = saved[role]


def _vocabulary(folder: Path) -> dict[str, int]:
    vocabulary = settings_in(folder / "tokenizer.json").get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
        return {token: number for number, (token, _) in enumerate(vocabulary)}
    return vocabulary


def _token_text(token: object) -> object:
    """A special token, or a list of them, without its options."""
    if isinstance(token, list):
        return sorted(map(str, map(_token_text, token))) or None
    return token.get("content") if isinstance(token, dict) else token


def _processor_and_licences(source: Path) -> list[Path]:
    """A processor's files, and the licences, except any that turns out to hold a licence key."""
    named = [path for path in _matching(source, _LICENCES) if _LICENCE_TITLE.search(path.stem)]
    # `LICENSE.MIT` and `LICENSE-2.0` have no real suffix.
    documents = [path for path in named if path.suffix in _DOCUMENTS or not path.suffix.islower()]
    return [*_matching(source, _PROCESSOR), *filter(_has_no_secret, documents)]


def _update_processor(source: Path, folder: Path) -> None:
    """Update the processor's legacy files, which older loaders prefer to the newly saved ones."""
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


def needed_code(folder: Path, source: Path | None = None) -> dict[str, Path]:
    """The custom code that the model in `folder` needs, as found there or else in `source`."""
    names = [
        name for file in folder.glob("*config.json") for name in _named_modules(settings_in(file))
    ]
    if (folder / "config.json").exists():
        names += _GENERATE
    found: dict[str, Path] = {}
    while names:
        name = names.pop()
        places = [home / name for home in (folder, source) if home and (home / name).is_file()]
        if places and name not in found:
            found[name] = places[0]
            names += [
                (Path(name).parent / other).as_posix() for other in _imported_files(places[0])
            ]
    return found


def _named_modules(settings: Any, names_code: bool = False) -> Iterator[str]:
    """The modules under `auto_map` and `custom_pipelines`, also in a part's own settings."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _named_modules(value, names_code or key in ("auto_map", "custom_pipelines"))
    elif isinstance(settings, list):
        for value in settings:
            yield from _named_modules(value, names_code)
    elif names_code and (own := _OWN_CLASS.fullmatch(str(settings))):
        yield f"{own[1]}.py"


def _imported_files(file: Path) -> Iterator[str]:
    """A script's vocabulary files and relative imports. Transformers too finds those by regex."""
    code = file.read_text("utf-8", "replace") if file.suffix == ".py" else ""
    yield from _VOCABULARY_NAME.findall(code)
    for module, names in _RELATIVE_IMPORT.findall(code):
        for each in [module] if module else re.findall(r"\w+", re.sub("#.*", "", names)):
            yield from (each.replace(".", "/") + end for end in (".py", "/__init__.py"))


def _copy_code(source: Path | None, folder: Path) -> None:
    """Add the code that `folder` lacks. Raises if any that it needs holds a secret."""
    for name, path in sorted(needed_code(folder, source).items()):
        code = path.read_bytes() if path.suffix == ".py" or name in _GENERATE else b""
        if code and (secrets := find_secrets(code, "code")):
            line = code.count(b"\n", 0, secrets[0].start) + 1
            raise InputError(
                f"The model's code {name} would be exported with a secret in line {line} "
                f"({secrets[0].rule}). Remove it from the original, or if it is none, end that "
                "line with `# pragma: allowlist secret`."
            )
        if path != folder / name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def _drop_unneeded_scripts(source: Path, folder: Path) -> None:
    """Remove scripts that an earlier release copied from `source`, and this export inherited."""
    if (source / EXPORT_RECORD).exists():  # `source` may be the export that is being replaced
        return
    needed = {*needed_code(folder, source), *(p.name for p in tokenizer_files(source))}
    for path in _matching(source, ("*.py", "tokenizer*", "vocab*")):
        copy = folder / path.name
        if path.name not in needed and copy.is_file() and filecmp.cmp(path, copy, shallow=False):
            copy.unlink()


def drop_credentials(folder: Path) -> None:
    """Transformers saves the arguments of `from_pretrained`, which may include a Hub token."""
    for path in _matching(folder, (*CONFIGS, "tokenizer_config.json", "*processor_config.json")):
        with edited(path) as settings:
            dropped = [*_pop_credentials(settings)]
        # Transformers 5 makes a special token of any setting whose name ends in `_token`.
        added = settings_in(folder / "tokenizer.json").get("added_tokens", ()) if dropped else ()
        if any(_token_text(token) in dropped for token in added):
            raise InputError(
                "The tokenizer would be exported with a credential in its vocabulary. Remove "
                "`use_auth_token` and its like from the original tokenizer_config.json."
            )


def _pop_credentials(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in [*settings.items()]:
        if isinstance(value, dict):
            yield from _pop_credentials(value)
        elif isinstance(value, str):
            # Special tokens have such names too, so the value must be random.
            is_key = name.lower().endswith(("token", "key", "secret")) and has_random_part(value)
            if (is_key or is_password_name(name)) and redact({name: value}) != {name: value}:
                yield settings.pop(name)


def _has_no_secret(path: Path) -> bool:
    data = path.read_bytes()
    if found := find_secrets(data, syntax_of(path.name, data)):
        warnings.warn(f"{path} is not exported: it seems to hold a secret.", stacklevel=2)
    return not found


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    visible = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    found = [p for p in visible if any(fnmatch(p.name.lower(), each) for each in patterns)]
    return [path for path in found if path.is_file() or path.name == TEMPLATE_FOLDER]


def _copy_missing(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        if not (folder / path.name).exists():
            _copy(path, folder / path.name)


def _copy(path: Path, target: Path) -> None:
    """Copy only the contents, because the Hub's cache has links to read-only files."""
    if path.is_dir():
        for template in path.glob("*.jinja"):
            _copy(template, target / template.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
