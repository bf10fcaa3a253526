"""Reading a run's data on several ranks: shared work, signals, kills and unusable caches."""

import os
import signal
import time

import pytest

from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train import runs

pytestmark = pytest.mark.slow

ALL_PARTS = ["eval0", "eval1", *(f"train{number}" for number in range(6))]


def launch(argv, log, send=None):
    """Logs each part of 4 rows that is made. On reaching the fourth it may `send` a signal to its
    rank, and then takes far longer than any test may.
    """
    from scale_bema.data import loader
    from scale_bema.data.cache import build

    rank, encode = os.getpid(), loader.Loader.encode
    loader.PART_ROWS = build.PART_ROWS = 4

    def logged(self, role, source, number):
        if send and (role, number) == ("train", 3):
            os.kill(rank, send)
        if send and number >= 3:
            time.sleep(1000)
        part = encode(self, role, source, number)
        with log.open("a") as file:
            file.write(f"{role}{number} " if part.rows else "")
        return part

    loader.Loader.encode = logged
    return runs.launch([str(word).replace("<rank>", os.environ["RANK"]) for word in argv])


def made(log):
    log.touch()
    parts = sorted(log.read_text().split())
    log.unlink()
    return parts


def test_no_part_is_made_twice_through_a_stop_a_kill_and_a_relaunch(inputs, whole, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    argv = runs.flags(inputs, folder, *runs.BEMA, "--data.cache_dir", tmp_path / "cache")
    with pytest.raises(RankFailed):
        on_ranks(1, launch, argv, log, signal.SIGKILL)
    assert log.read_text().split() == ["train0", "train1", "train2"]
    assert on_ranks(2, launch, argv, log, signal.SIGTERM) == [None, None]
    assert (folder / "stopped").exists()
    on_ranks(2, launch, [*argv, "--exit_after_steps", 3], log)
    assert made(log) == ALL_PARTS
    on_ranks(2, launch, argv, log)
    assert made(log) == []
    runs.assert_same_run(folder, whole)


@pytest.mark.parametrize("usable", [True, False])
def test_hosts_with_a_cache_of_their_own(inputs, whole, tmp_path, capsys, usable):
    if not usable:
        (tmp_path / "host1").touch()  # Permissions would not stop root from making a folder.
    cache = tmp_path / "host<rank>"
    argv = runs.flags(inputs, tmp_path / "run", *runs.BEMA, "--data.cache_dir", cache)
    on_ranks(2, launch, argv, tmp_path / "log")
    runs.assert_same_run(tmp_path / "run", whole)
    output = capsys.readouterr().out
    if usable:
        assert made(tmp_path / "log") == sorted(2 * ALL_PARTS) and "is not used" not in output
    else:
        assert "each rank tokenises all data: [Errno 20] Not a directory" in output


def test_a_bad_row_or_other_data_on_one_host_ends_all_ranks(inputs, tmp_path):
    for rank in (0, 1):
        runs.write_sums(tmp_path / f"{rank}.jsonl", 9, start=rank)
    argv = runs.flags(inputs, tmp_path / "run", "--data.eval", tmp_path / "<rank>.jsonl")
    errors = on_ranks(2, launch, argv, tmp_path / "log")
    assert list(map(str, errors)) == 2 * ["Rank 1 has read other data than rank 0."]
    with (tmp_path / "1.jsonl").open("a") as file:
        file.write('{"question": "?"}\n')
    errors = on_ranks(2, launch, argv, tmp_path / "log")
    assert all("1.jsonl, line 10: there is no key 'answer'" in str(error) for error in errors)
