"""A lock between jobs that also holds where the file system's locks do not. It needs no torch.

The lock is a file that exists while it is held, and that its holder touches every second. A file
that a killed job left is deleted by the next one, once nothing shows that its holder lives.
"""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from scale_bema.errors import CheckpointError, InputError
from scale_bema.file_names import LOCK
from scale_bema.text import printable

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0
"""A holder on another machine counts as dead after this long without a heartbeat."""

logger = logging.getLogger(__name__)

_held: dict[Path, "_LockFile"] = {}
os.register_at_fork(after_in_child=_held.clear)


class Lock:
    """Held until `release`, garbage collection or the end of this process, and not by its forks.

    The locks of one process do not exclude each other, so a trainer and its logger can both lock.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.parent.resolve() / path.name
        self._file = _held[path] if _is_ours(path) else _LockFile(path)
        self._file.users += 1
        self.release = weakref.finalize(self, self._file.leave)

    def check(self) -> None:
        """Raise if this job has lost the lock."""
        self._file.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.release()


def release_all() -> None:
    """Give up every lock of this process. Call it before `os._exit`, which runs no finalizers."""
    for file in list(_held.values()):
        file.users = 1
        file.leave()


def check_folders_of(path: Path) -> None:
    """Raise if this job locked a folder above `path`, and has lost that lock."""
    for folder in path.absolute().parents:
        if file := _held.get(folder.resolve() / LOCK):
            file.check()


def live_holder(path: Path) -> str | None:
    """The host of the job that holds the lock at `path`. A dead job's file is deleted."""
    path = path.parent.resolve() / path.name
    if _is_ours(path):  # closing the file would drop this process's `fcntl` lock
        return socket.gethostname()
    deadline, first_beat = time.monotonic() + SILENCE_SECONDS, None
    with suppress(FileNotFoundError):  # it is free
        while True:
            with path.open("r+b") as file:  # on NFS, only a new `open` shows a fresh time
                text, status = file.read(4096), os.fstat(file.fileno())
                holder = _parse(text)
                first_beat = first_beat or status.st_mtime_ns
                has_it_open = _has_open(holder, status)
                is_beating = status.st_mtime_ns != first_beat
                if has_it_open or is_beating or _is_locked(file.fileno()):
                    return printable(str(holder.get("host", "some machine")))
                # Earlier releases left only a host's name. An empty file is still being written.
                is_dead = has_it_open is False or (text and not holder)
                if (is_dead or time.monotonic() > deadline) and _is_at(path, file.fileno()):
                    path.unlink()
                    if not is_dead:
                        logger.warning("Waited %g s for a killed job's %s.", SILENCE_SECONDS, path)
                    break
            time.sleep(HEARTBEAT_SECONDS / 10)
    return None


class _LockFile:
    """This process's one descriptor of a lock file, and the thread that keeps it alive."""

    def __init__(self, path: Path) -> None:
        self.users = 0
        self._path, self._pid, self._released = path, os.getpid(), threading.Event()
        self._descriptor = _create(path)
        _held[path] = self
        self._beat()
        threading.Thread(target=self._keep_beating, name="lock heartbeat", daemon=True).start()

    def is_in_place(self) -> bool:
        return _is_at(self._path, self._descriptor)

    def check(self) -> None:
        # A folder that was moved or deleted has nothing left to damage.
        if not self.is_in_place() and self._path.parent.exists():
            raise CheckpointError(
                f"This job has lost its lock {self._path}: the file was deleted, or another job "
                f"took over while this one stood still. This job stops, so as to damage nothing."
            )

    def leave(self) -> None:
        self.users -= 1
        if self.users or os.getpid() != self._pid:
            return
        with suppress(OSError):  # the next job deletes a file that stays
            if self.is_in_place():
                self._path.unlink()
        if _held.get(self._path) is self:
            del _held[self._path]
        self._released.set()

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            self._beat()
        os.close(self._descriptor)

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(self._descriptor)
        # Taken again each time, because any code here that reads the file drops this kind of lock.
        # Unlike `flock`, it reaches other hosts on GPFS, and forks do not inherit it.
        with suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _create(path: Path) -> int:
    holder = {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}
    while True:
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            break
        if path.is_symlink():
            raise InputError(f"{path} is a link, where this job needs to put its lock. Move it.")
        if host := live_holder(path):
            raise InputError(
                f"Another job, on {host}, is running in {path.parent}. Wait for it to end, or "
                f"choose another folder."
            )
    with suppress(OSError):  # on a full disk, the heartbeat alone holds the lock
        os.write(descriptor, json.dumps(holder | {"fd": descriptor}).encode())
    return descriptor


def _parse(text: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(holder := json.loads(text), dict):
            return holder
    return {}


def _is_ours(path: Path) -> bool:
    return (file := _held.get(path)) is not None and file.is_in_place()


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def _is_locked(descriptor: int) -> bool:
    """Whether another process has locked the file.

    If not, this one now holds its `fcntl` lock, so that only one job deletes a dead job's file.
    """
    # Earlier releases hold `flock`. NFS would let it block this process's own `fcntl` lock.
    for lock, mode in (
        (fcntl.flock, fcntl.LOCK_SH),
        (fcntl.flock, fcntl.LOCK_UN),
        (fcntl.lockf, fcntl.LOCK_EX),
    ):
        try:
            lock(descriptor, mode | fcntl.LOCK_NB)
        except OSError as error:  # any other error means that such locks do not work here
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return True
    return False


def _has_open(holder: dict[str, Any], file: os.stat_result) -> bool | None:
    """Whether the holder's process still has the file open. None if that cannot be seen here."""
    try:
        if not holder.get("pid_space") or holder["pid_space"] != _pid_space():
            return None
        opened = Path(f"/proc/{holder['pid']}/fd/{holder['fd']}").stat()
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return holder["pid"] != os.getpid() and os.path.samestat(opened, file)


def _pid_space() -> str | None:
    """Equal in processes that see each other in /proc: of one user, container and boot."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.getuid()}@{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()} {boot}"
    return None
