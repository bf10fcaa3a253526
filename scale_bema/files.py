"""Writing a file so that readers, and a kill, only ever find a complete one."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, which replaces `path` if the block succeeds."""
    if path.exists() and not path.is_file():  # a device such as /dev/stdout must not be replaced
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # torch's profiler chooses a trace's compression by the suffix.
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
