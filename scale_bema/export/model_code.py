"""The code that a model folder needs: what its configs name, and what that imports in turn.

An export is what gets shared, so no other script goes into it, and no code that holds a secret.
"""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.export.json_files import settings_in
from scale_bema.provenance.detection import find_secrets

_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
# A class in another repository is written `owner/name--module.Class`, and is fetched from there.
_OWN_CLASS = re.compile(r"(?!.*--)(\w[\w/-]*)\.\w+")
_RELATIVE_IMPORT = re.compile(r"(?m)^[ \t]*from\s+\.(\w[\w.]*)?\s+import\s+(\([^()]*|.*)")
# A tokenizer's class names its own files, as in `{"vocab_file": "words.txt"}`.
_VOCABULARY_NAME = re.compile(r"""(?:vocab|merges)_file["']:\s*["'](\w[\w.-]*)(?<!\.json)["']""")


def needed_code(folder: Path, source: Path | None = None) -> dict[str, Path]:
    """Each file that the model in `folder` needs, and where it is: there, or else in `source`."""
    names = [name for file in folder.glob("*config.json") for name in _named(settings_in(file))]
    if (folder / "config.json").exists():
        names += _GENERATE
    found: dict[str, Path] = {}
    while names:
        name = names.pop()
        places = [home / name for home in (folder, source) if home and (home / name).is_file()]
        if places and name not in found:
            found[name] = places[0]
            names += [(Path(name).parent / other).as_posix() for other in _imported(places[0])]
    return found


def copy(source: Path | None, folder: Path) -> None:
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


def _named(settings: Any, is_code: bool = False) -> Iterator[str]:
    """The modules under `auto_map` and `custom_pipelines`, also in a part's own settings."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _named(value, is_code or key in ("auto_map", "custom_pipelines"))
    elif isinstance(settings, list):
        for value in settings:
            yield from _named(value, is_code)
    elif is_code and (own := _OWN_CLASS.fullmatch(str(settings))):
        yield f"{own[1]}.py"


def _imported(file: Path) -> Iterator[str]:
    """Transformers gives a model's code only its relative imports, and finds them by pattern."""
    code = file.read_text("utf-8", "replace") if file.suffix == ".py" else ""
    yield from _VOCABULARY_NAME.findall(code)
    for module, names in _RELATIVE_IMPORT.findall(code):
        for each in [module] if module else re.findall(r"\w+", re.sub("#.*", "", names)):
            yield from (each.replace(".", "/") + end for end in (".py", "/__init__.py"))
