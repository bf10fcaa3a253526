"""The lock between real processes, on each kind of file system and from another host."""

import fcntl
import multiprocessing
import os
import shutil
import signal
import socket
import time
from contextlib import suppress

import pytest

from scale_bema.checkpoint import atomic, claim
from scale_bema.errors import InputError, ScaleBemaError
from scale_bema.parallel import lock
from tests.checkpoint import faults

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]
FORK = multiprocessing.get_context("fork")


def locks_within_a_host(patch):
    """As a mount whose locks succeed, and are not seen by other hosts."""
    for name in ("flock", "lockf"):
        patch.setattr(fcntl, name, lambda *args: None)


FILE_SYSTEMS = {
    "locks": lambda patch: None,
    "no locks": faults.without_locks,
    "locks within a host": locks_within_a_host,
}
on_each_file_system = pytest.mark.parametrize("mount", FILE_SYSTEMS.values(), ids=FILE_SYSTEMS)
on_each_host = pytest.mark.parametrize("host", [socket.gethostname(), "far"], ids=["here", "far"])


class Job:
    """A process that calls what it is sent, and answers with the result or the error."""

    def __init__(self, host):
        self._pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs, host))
        self.process.start()

    def _serve(self, pipe, host):
        socket.gethostname = lambda: host
        while True:
            function, *args = pipe.recv()
            try:
                pipe.send(function(*args))
            except ScaleBemaError as error:
                pipe.send(str(error))

    def send(self, *call):
        self._pipe.send(call)

    def answer(self):
        assert self._pipe.poll(30)
        return self._pipe.recv()

    def __call__(self, *call):
        self.send(*call)
        return self.answer()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    jobs = []
    yield lambda host="far": jobs.append(Job(host)) or jobs[-1]
    for job in jobs:
        job.kill()


def impatient(patch):
    """Only for holders that are dead or frozen: a live one may be slow on a busy machine."""
    patch.setattr(lock, "SILENCE_SECONDS", 0.1)


entered = []


def enter(context):
    entered.append(context)
    return context.__enter__()


def open_run(folder):
    enter(claim.claimed(folder))
    claim.write_text(folder / "config.yaml", claim.CONFIG_HEADER)


def begin_save(target):
    (enter(atomic.staged(target)) / "weights").write_text(str(os.getpid()))


def leave():
    entered.pop().__exit__(None, None, None)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@on_each_file_system
@on_each_host
def test_a_second_job_is_refused_until_the_first_is_killed(
    mount, host, start, tmp_path, monkeypatch
):
    mount(monkeypatch)
    first, root = start(host), tmp_path / "checkpoints"
    first(open_run, tmp_path)
    first(begin_save, root / "step-1")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"Another job, on {host}, is"), claim.claimed(tmp_path):
        pass
    assert contents(tmp_path) == before
    assert first(leave) is None
    first(begin_save, root / "step-2")
    first.kill()

    began = time.monotonic()
    if host == "far":
        impatient(monkeypatch)
    with claim.claimed(tmp_path) as checkpoints:
        assert checkpoints == [*root.iterdir()] == [root / "step-1"]
    assert host == "far" or time.monotonic() - began < lock.SILENCE_SECONDS
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "config.yaml"]


@on_each_file_system
@on_each_host
def test_two_writes_to_one_folder_both_succeed(mount, host, start, tmp_path, monkeypatch):
    mount(monkeypatch)
    first = start(host)
    first(begin_save, tmp_path / "out")
    begin_save(tmp_path / "out")
    leave()
    assert first(leave) is None
    expected = {tmp_path / "out": False, tmp_path / "out/weights": b"%d" % first.process.pid}
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("mount", "host"), [("locks", "far"), ("no locks", socket.gethostname())], ids=["far", "here"]
)
def test_a_frozen_job_keeps_its_folder(mount, host, start, tmp_path, monkeypatch):
    FILE_SYSTEMS[mount](monkeypatch)
    impatient(monkeypatch)
    first = start(host)
    first(open_run, tmp_path)
    first.freeze()
    with pytest.raises(InputError, match="Another job"):
        claim.locked(tmp_path)


def test_a_job_that_was_taken_for_dead_changes_nothing_more(start, tmp_path, monkeypatch):
    faults.without_locks(monkeypatch)
    impatient(monkeypatch)
    first, root = start(), tmp_path / "checkpoints"
    first(open_run, tmp_path)
    first(begin_save, root / "step-1")
    first.freeze()
    with claim.claimed(tmp_path):
        for step in ("step-1", "step-2"):
            begin_save(root / step)
            leave()
        before = contents(tmp_path)
        os.kill(first.process.pid, signal.SIGCONT)
        assert "lost its lock" in first(leave)
        assert "lost its lock" in first(begin_save, root / "step-2")
        assert "lost its lock" in first(claim.tidy, root, 1)
        assert "lost its lock" in first(claim.write_text, tmp_path / "config.yaml", "")
        first(leave)
        assert contents(tmp_path) == before


def fork_a_worker(*, stays):
    if not (pid := os.fork()):
        time.sleep(30) if stays else leave()
        os._exit(0)
    return pid if stays else os.waitpid(pid, 0)[1]


def fork_workers():
    assert fork_a_worker(stays=False) == 0
    return fork_a_worker(stays=True)


def test_a_fork_neither_drops_nor_keeps_the_lock(start, tmp_path):
    first = start(socket.gethostname())
    first(open_run, tmp_path)
    worker = first(fork_workers)
    try:
        with pytest.raises(InputError, match="Another job"):
            claim.locked(tmp_path)
        first.kill()
        claim.locked(tmp_path).close()
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)


def test_a_process_holds_the_lock_until_its_last_user_leaves(start, tmp_path):
    trainer, logger, other = claim.locked(tmp_path), claim.locked(tmp_path / "."), start()
    trainer.close()
    assert "Another job" in other(open_run, tmp_path)
    logger.close()
    assert other(open_run, tmp_path) is None


def test_the_copy_of_a_running_jobs_folder_is_free(start, tmp_path):
    start(socket.gethostname())(open_run, tmp_path / "run")
    claim.locked(shutil.copytree(tmp_path / "run", tmp_path / "copy")).close()
    assert not (tmp_path / "copy/.lock").exists()


@pytest.mark.parametrize("killed", [False, True])
def test_of_jobs_that_start_together_one_runs(killed, start, tmp_path):
    for turn in range(5):
        folder, jobs = tmp_path / str(turn), [start(socket.gethostname()) for _ in range(4)]
        if killed:
            jobs[0](open_run, folder)
            jobs.pop(0).kill()
        for job in jobs:
            job.send(open_run, folder)
        answers = [job.answer() for job in jobs]
        assert answers.count(None) == 1 and all("Another job" in a for a in answers if a)


def lock_as_earlier_releases(path):
    fcntl.flock(file := enter(path.open("w")), fcntl.LOCK_EX)
    print("node7", end="", file=file, flush=True)


def test_an_earlier_release_is_obeyed_while_it_runs(start, tmp_path):
    first = start()
    first(lock_as_earlier_releases, tmp_path / ".lock")
    with pytest.raises(InputError, match="Another job"):
        claim.locked(tmp_path)
    first.kill()
    claim.locked(tmp_path).close()
