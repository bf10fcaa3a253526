"""Several jobs that write one folder, and are killed as they do."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest

from scale_bema.checkpoint import atomic, claim
from scale_bema.errors import CheckpointError
from tests.checkpoint import faults
from tests.ranks import run_ranks

PARTS = ("a", "b", "inner/c")
FILE_SYSTEMS = [
    (),
    (faults.without_locks,),
    (faults.without_exchange,),
    (faults.without_locks, faults.without_exchange),
]
on_each_file_system = pytest.mark.parametrize(
    "lacks", FILE_SYSTEMS, ids=["local", "no locks", "no exchange", "neither"]
)


def mount(lacks, patch):
    for lack in lacks:
        lack(patch)


def fill(folder, text, parts=PARTS):
    for part in parts:
        (folder / part).parent.mkdir(parents=True, exist_ok=True)  # as other libraries' savers do
        (folder / part).write_text(text)


def write(target, text):
    with atomic.staged(target) as staging:
        fill(staging, text)


def read(target):
    """The text of the one write that `target` holds all of."""
    [text] = {(atomic.readable(target) / part).read_text() for part in PARTS}
    return text


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_folder_that_another_job_has_promoted_replaces_nothing(tmp_path):
    write(tmp_path / "out", "good")
    with pytest.raises(FileNotFoundError):
        atomic.promote(tmp_path / "next", tmp_path / "out")
    assert read(tmp_path / "out") == "good" and names(tmp_path) == ["out"]


def test_leftovers_of_earlier_releases_are_tidied_and_nothing_else(tmp_path):
    others = [".step-1.lock", ".step-1.notes", ".step-1.old.partial", ".mine.partial"]
    for name in (".step-1.partial", ".step-1.partial-0a1b2c3d", ".step-2.previous-0a1b2c3d"):
        fill(tmp_path / name, "half", PARTS[:1])
    for name in (".step-3.previous", *others):
        fill(tmp_path / name, "whole")
    claim.tidy(tmp_path)
    assert names(tmp_path) == sorted([*others, "step-3"]) and read(tmp_path / "step-3") == "whole"


def job(folder, lacks, name, seed, log):
    """Write until killed. It pauses before calls to the file system, to let the others in."""
    mount(lacks, pytest.MonkeyPatch())
    choose, target = random.Random(seed), folder / "out"
    doomed_at = choose.randrange(1, 600)
    calls = itertools.count()

    def meddle(event, details):
        if event == "open" or event.startswith(("os.", "fcntl.")):
            if next(calls) == doomed_at:
                signal.raise_signal(signal.SIGKILL)
            if choose.random() < (0.5 if event == "os.rename" else 0.05):
                time.sleep(choose.random() / 200)

    sys.addaudithook(meddle)
    for number in itertools.count():
        text, kind = f"{name}-{number}", choose.random()
        with suppress(CheckpointError, OSError):
            if kind < 0.6:
                write(target, text)
                os.write(log, f"{text}\n".encode())
            elif kind < 0.8:
                write(folder / "next", text)
                atomic.promote(folder / "next", target)
            elif kind < 0.9:
                atomic.remove(folder / "next")
            else:
                atomic.recover(target)


def stress(folder, lacks, rounds):
    """Stop all jobs every few milliseconds, and look at what a kill then would have left."""
    fork, choose = multiprocessing.get_context("fork"), random.Random(0)
    shared, log = folder / "shared", os.open(folder / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    write(shared / "out", "start")
    for turn in range(rounds):
        arguments = [(shared, lacks, f"{turn}-{n}", choose.random(), log) for n in range(3)]
        jobs = [fork.Process(target=job, args=each) for each in arguments]
        for process in jobs:
            process.start()
        while running := [process.pid for process in jobs if process.is_alive()]:
            time.sleep(choose.random() / 100)
            for pid in running:
                os.kill(pid, signal.SIGSTOP)
                os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            try:
                returned = (folder / "log").stat().st_size
                assert read(shared / "out") != "start" or not returned
            finally:
                for pid in running:
                    os.kill(pid, signal.SIGCONT)
        assert [process.exitcode for process in jobs] == [-signal.SIGKILL] * 3
    atomic.remove(shared / "next")
    write(shared / "out", "end")
    return names(shared), len((folder / "log").read_text().split())


@pytest.mark.slow
@on_each_file_system
def test_there_is_always_one_whole_folder(lacks, tmp_path):
    [(left, saves)] = run_ranks(1, stress, tmp_path, lacks, 8, preload=atomic.__name__)
    print(f"{saves} saves returned")
    assert left == ["out"] and saves > 4
