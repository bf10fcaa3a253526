"""The token cache in one job. tests/train/test_data.py has it on several ranks."""

import errno
import fcntl
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from scale_bema.data import DataConfig, Order, cache, load_data, mapping
from scale_bema.data.order import shuffle
from scale_bema.data.readers import files, row_reader
from scale_bema.data.sources import SourceEncoder
from scale_bema.errors import InputError, ScaleBemaError
from tests.data.helpers import BYTES, contents, marked, tokenizer_with, write_jsonl, write_pairs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:The token cache"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<end>{% endfor %}"
)


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """Stamps are trusted at once, as they are for a file that was written some seconds ago."""
    monkeypatch.setattr(files, "CLOCK_TICK", 0)


@pytest.fixture
def config(tmp_path):
    file = write_pairs(tmp_path / "train.jsonl", 1124)
    return DataConfig(train=str(file), max_length=24, cache_dir=str(tmp_path / "tokens"))


@pytest.fixture
def small(config, tmp_path):
    return replace(config, train=str(write_pairs(tmp_path / "small.jsonl", 9)), max_length=99)


@pytest.fixture
def workers(monkeypatch):
    """Several parts, each shared among processes."""
    monkeypatch.setattr(mapping, "FIRST_PART_BYTES", 20_000)
    monkeypatch.setattr(mapping, "BYTES_PER_WORKER", 10_000)
    monkeypatch.setattr(mapping, "_cores", lambda: 3)


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Returns how many rows were tokenised into the cache since it was last called."""
    log, encode = tmp_path / "made", mapping._encode

    def logged(numbers):
        with log.open("a") as file:
            file.write("." * len(numbers))
        return encode(numbers)

    def since():
        log.touch()
        count = log.stat().st_size
        log.unlink()
        return count

    monkeypatch.setattr(mapping, "_encode", logged)
    return since


def uncached(config, tokenizer=BYTES):
    return contents(load_data(replace(config, cache=False), tokenizer))


def cached(config, tokenizer=BYTES):
    return contents(load_data(config, tokenizer))


def stored(config, pattern):
    (path,) = (Path(config.cache_dir) / "tokens-v2").glob(pattern)
    return path


def flip(path, position):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


def edit_unnoticeably(path, old, new):
    before, text = path.stat(), path.read_bytes()
    assert old in text and len(old) == len(new)
    with path.open("r+b") as file:
        file.write(text.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_cache_gives_the_same_data_as_memory(config, workers):
    data = load_data(config, BYTES)
    assert data.fingerprint == "1-f116bbfd168ac2cf185894e58c500712"  # from the first release
    cut = next(note for note in data.notes if "truncated" in note)
    assert cut.startswith(
        "train: 224 of 1,124 rows truncated to 24 tokens (data.max_length), losing 1,076 "
    )
    assert contents(data) == uncached(config)
    assert [marked(e) for e in data.eval[-5:][::2]] == [marked(data.eval[i]) for i in (-5, -3, -1)]


def test_a_relaunch_reads_no_row_and_hashes_no_data(config, made, monkeypatch):
    first = cached(config)
    assert made() == 1124
    hash_files = cache._hash_files
    monkeypatch.setattr(SourceEncoder, "__init__", lambda *args: pytest.fail("rows were read"))
    monkeypatch.setattr(
        cache,
        "_hash_files",
        lambda f: pytest.fail("hashed") if f[0].suffix == ".jsonl" else hash_files(f),
    )
    assert cached(config) == first


def test_other_held_out_data_and_a_fresh_copy_reuse_the_training_tokens(config, small, made):
    cached(config)
    made()
    shutil.copy(config.train, f"{config.train}.copy")
    shutil.move(f"{config.train}.copy", config.train)
    other = replace(config, eval=small.train, max_eval_examples=3)
    found = cached(other)
    assert made() == 9 and found == uncached(other)


def test_several_sources_with_tool_calls_whose_form_depends_on_a_later_part(
    config, tmp_path, workers
):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "?"}, answer]}

    rows = [chat({"a": 1}), *[{"messages": []}] * 500, chat({"a": 2.0})]
    (tmp_path / "b.csv").write_bytes(
        "A title\nquestion;answer\ncafé au lait;oui\n".encode("cp1252")
    )
    sources = [str(write_jsonl(tmp_path / "a.jsonl", rows)), str(tmp_path / "b.csv")]
    config = replace(config, train=sources, eval=sources[::-1], max_length=200, encoding="cp1252")
    tokenizer = tokenizer_with(TEMPLATE, ["<end>"])
    assert '{"a": 1.0}' in marked(load_data(config, tokenizer).train[0], tokenizer)
    assert cached(config, tokenizer) == uncached(config, tokenizer)


def test_the_first_bad_row_is_named(config, workers):
    lines = Path(config.train).read_text().splitlines()
    lines[400:] = ['{"prompt": "a"}'] * 700
    Path(config.train).write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 401: there is no key 'response'"):
        cached(config)


def test_each_shard_is_opened_a_fixed_number_of_times(config, tmp_path, workers, monkeypatch):
    for shard in range(9):
        write_pairs(tmp_path / f"shard{shard}.jsonl", 100)
    open_text = row_reader.open_text

    def logged(path, encoding):
        with (tmp_path / "opened").open("a") as log:
            log.write(path.stem[-1])
        return open_text(path, encoding)

    monkeypatch.setattr(row_reader, "open_text", logged)
    cached(replace(config, train=f"{tmp_path}/shard*.jsonl"))
    # The first row gives the keys, and the first thousand say whether there are system prompts.
    assert sorted((tmp_path / "opened").read_text()) == sorted("0" + 2 * "012345678")


@pytest.fixture
def stuck_job(config, workers, made, tmp_path, monkeypatch):
    """Another job, whose workers have stopped in the second part until the file `go` exists."""
    encode = mapping._encode

    def stuck(numbers):
        while "line 1'" not in repr(mapping._part[1][0]) and not (tmp_path / "go").exists():
            (tmp_path / "stuck").touch()
            time.sleep(0.02)
        return encode(numbers)

    with monkeypatch.context() as patch:
        patch.setattr(mapping, "_encode", stuck)
        job = multiprocessing.get_context("fork").Process(target=cached, args=[config])
        job.start()
    while job.is_alive() and not (tmp_path / "stuck").exists():
        time.sleep(0.02)
    yield job
    job.kill()


def test_a_suspended_job_holds_up_no_other_and_ends_well(config, stuck_job, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: pytest.fail("a lock was taken"))
    assert cached(config) == uncached(config)
    (tmp_path / "go").touch()
    stuck_job.join(60)
    assert stuck_job.exitcode == 0 and not list(Path(config.cache_dir).glob("*/*.partial"))


def test_a_kill_leaves_no_process_and_loses_only_one_part(config, made, stuck_job):
    first_part, descendants = made(), psutil.Process(stuck_job.pid).children(recursive=True)
    stuck_job.kill()
    _, left = psutil.wait_procs(descendants, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    assert cached(config) == uncached(config)
    assert first_part > 0 and made() == 1124 - first_part


def test_the_end_of_the_tokenising_process_is_an_error(config, workers, monkeypatch):
    monkeypatch.setattr(mapping, "_encode", lambda numbers: os.kill(os.getpgid(0), signal.SIGKILL))
    with pytest.raises(ScaleBemaError, match="was killed"):
        cached(config)


@pytest.mark.parametrize("tick", [0, 1000], ids=["old file", "new file"])
def test_an_edit_that_keeps_size_and_mtime_is_seen(small, monkeypatch, tick):
    monkeypatch.setattr(files, "CLOCK_TICK", tick)
    before = cached(small)
    edit_unnoticeably(Path(small.train), b"Say 3", b"Say x")
    assert before != cached(small) == uncached(small)


def test_a_file_added_to_a_glob_is_seen(small, tmp_path):
    config = replace(small, train=str(tmp_path / "s*.jsonl"))
    before = cached(config)
    write_jsonl(tmp_path / "second.jsonl", [{"prompt": "a", "response": "b"}])
    assert before != cached(config) == uncached(config)


def test_changes_in_a_dataset_folder_are_seen(small, tmp_path, datasets):
    (tmp_path / "set").mkdir()
    file = write_pairs(tmp_path / "set/train-0.jsonl", 9)
    config = replace(small, train=str(tmp_path / "set"), eval=str(tmp_path / "set"))
    assert len(load_data(config, BYTES).train) == 8
    edit_unnoticeably(file, b"Say 0", b"Say x")
    assert marked(load_data(config, BYTES).train[0]).startswith("Say x")
    write_pairs(tmp_path / "set/train-1.jsonl", 2)
    assert len(load_data(config, BYTES).train) == 10


def test_other_settings_tokenizers_templates_and_libraries_are_seen(small, tmp_path, monkeypatch):
    turns = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    rows = [{"messages": turns, "text": "éfg"}]
    chats = str(tmp_path / "chats.jsonl")
    Path(chats).write_text(json.dumps(rows[0], ensure_ascii=False), encoding="utf-8")
    config = replace(small, train=chats, eval=chats)
    cases = [
        (config, tokenizer_with(TEMPLATE)),
        (config, tokenizer_with(TEMPLATE, ["<end>"])),
        (config, tokenizer_with(TEMPLATE.replace(":", "="))),
        (replace(config, max_length=25), tokenizer_with(TEMPLATE)),
        (replace(config, text_key="text"), tokenizer_with(TEMPLATE)),
        (replace(config, text_key="text", encoding="cp1251"), tokenizer_with(TEMPLATE)),
        (replace(config, text_key="text"), tokenizer_with(TEMPLATE, wraps="<s> $A")),
    ]
    found = [cached(*case) for case in cases]
    assert found == [uncached(*case) for case in cases]
    assert len({each["fingerprint"] for each in found}) == len(cases)
    before = cache._software_key()
    (tmp_path / "tokenizers-99.dist-info").mkdir()
    (tmp_path / "tokenizers-99.dist-info/METADATA").write_text("Name: tokenizers\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cache._software_key() != before


def test_a_template_is_cached_only_if_its_date_is_fixed(small):
    fixed = "{% if strftime_now is defined %}{{ strftime_now('%d') }}{% endif %}"
    cached(small, tokenizer_with(fixed + TEMPLATE))
    with pytest.warns(UserWarning, match="may print today's date"):
        cached(small, tokenizer_with("{% set f = '%d' %}{{ strftime_now(f) }}" + TEMPLATE))


def test_tokens_that_were_cut_on_request_are_not_served_without_one(config):
    load_data(config, BYTES, max_positions=24)
    with pytest.raises(InputError, match="longer than the model's 24 positions"):
        load_data(replace(config, max_length=None), BYTES, max_positions=24)


def test_data_that_changes_while_it_is_read_is_not_stored(small, monkeypatch):
    encode, original = mapping.Mapper.encode, uncached(small)

    def edit_first(self, source):
        edit_unnoticeably(Path(small.train), b"Say 3", b"Say x")
        return encode(self, source)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="changed while"):
        patch.setattr(mapping.Mapper, "encode", edit_first)
        cached(small)
    edit_unnoticeably(Path(small.train), b"Say x", b"Say 3")
    assert cached(small) == original


def test_a_full_disk_gives_a_note_and_its_room_back(config, monkeypatch):
    def fill_up(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mapping.Mapper, "write_tokens", fill_up)
    with pytest.warns(UserWarning, match="is not used.*No space left"):
        assert cached(config) == uncached(config)
    assert not list(Path(config.cache_dir).rglob("*.arrow"))


def test_nothing_is_written_unless_a_folder_is_given(small, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALE_BEMA_CACHE_DIR", small.cache_dir)
    cached(replace(small, cache_dir=None))
    cached(replace(small, cache=False))
    assert not (tmp_path / "tokens").exists()


def test_a_file_that_is_cut_short_or_purged_is_made_again(small):
    expected = cached(small)
    for pattern in ("train-*/tokens", "split-*/train", "stamp-*/entry.json"):
        os.truncate(stored(small, pattern), 9)
        assert cached(small) == expected
        stored(small, pattern).unlink()
        assert cached(small) == expected


@pytest.mark.parametrize(
    ("pattern", "position"),
    [("train-*/tokens", 40), *[("split-*/train", byte) for byte in (0, 6, 8, 11, 12, 16)]],
    ids=["token", "offset", "huge offset", "length", "huge length", "loss tokens", "digest"],
)
def test_a_flipped_bit_is_never_trained_on(small, pattern, position):
    expected = cached(small)
    flip(stored(small, pattern), position)
    with pytest.raises(InputError, match=r"is damaged\. The next launch makes it again"):
        cached(small)
    assert cached(small) == expected


def test_the_stored_order_is_the_order_even_if_damaged_or_not_writable(small, monkeypatch):
    size, order = 5000, load_data(small, BYTES).make_order
    expected = Order(size, 7).take(10, size)
    assert order(size, 7).take(10, size) == expected
    with monkeypatch.context() as patch:
        shuffle.cache_clear()
        patch.setattr("numpy.argsort", lambda *args, **kwargs: pytest.fail("sorted again"))
        assert order(size, 7).take(10, size) == expected
    flip(stored(small, "order-*-0/order"), 1000)
    assert order(size, 7).take(10, size) == expected
    shutil.rmtree(small.cache_dir)
    Path(small.cache_dir).touch()
    assert order(size, 8).take(0, 9) == Order(size, 8).take(0, 9)


def test_a_pickled_copy_reads_the_cache_after_the_original_is_gone(small):
    original = load_data(small, BYTES).train
    pickled, tokens = pickle.dumps(original), [example.tokens.tolist() for example in original]
    del original
    gc.collect()
    assert [example.tokens.tolist() for example in pickle.loads(pickled)] == tokens
