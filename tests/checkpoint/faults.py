"""File systems that misbehave, made by replacing what Python calls the system with."""

import errno
import fcntl
import os
import shutil
import threading

from scale_bema.checkpoint import atomic, store


def without_folder_renames(patch):
    """As a bucket mount."""
    rename = os.rename

    def files_only(source, target, **options):
        if os.path.isdir(source):  # noqa: PTH112
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        rename(source, target, **options)

    patch.setattr(os, "rename", files_only)


def without_locks(patch):
    """As some Lustre mounts."""

    def unsupported(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    patch.setattr(fcntl, "flock", unsupported)
    patch.setattr(fcntl, "lockf", unsupported)


def without_exchange(patch):
    """As NFS, which needs two renames to replace a folder."""
    patch.setattr(atomic, "_exchange", lambda a, b: False)


def without_deletes(patch):
    """As NFS, while another machine has one of a checkpoint's files open."""
    rmtree = shutil.rmtree

    def unless_busy(path, ignore_errors=False, **options):
        if not any(store.MANIFEST in files for _, _, files in os.walk(path)):
            rmtree(path, ignore_errors, **options)
        elif not ignore_errors:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    patch.setattr(shutil, "rmtree", unless_busy)


def held_writes(patch):
    """Keep writes in the background from starting until the returned event is set."""
    write, released = store.write, threading.Event()

    def held(*args):
        assert threading.current_thread() is threading.main_thread() or released.wait(100)
        write(*args)

    patch.setattr(store, "write", held)
    return released
