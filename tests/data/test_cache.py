"""The token cache in one job. tests/train/test_data.py has it on several ranks."""

import errno
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from scale_bema.data import DataConfig, Order, load_data
from scale_bema.data.cache import build, keys, once
from scale_bema.data.cache.checked_file import BLOCK, CheckedFile, Damaged
from scale_bema.data.loader import PART_ROWS, Loader
from scale_bema.data.readers import stamp
from scale_bema.errors import InputError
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
    monkeypatch.setattr(stamp, "CLOCK_TICK", 0)


@pytest.fixture
def config(tmp_path):
    file = write_pairs(tmp_path / "train.jsonl", 2 * PART_ROWS + 100)
    return DataConfig(train=str(file), max_length=24, cache_dir=str(tmp_path / "tokens"))


@pytest.fixture
def small(config, tmp_path):
    return replace(config, train=str(write_pairs(tmp_path / "small.jsonl", 9)), max_length=99)


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Returns the parts that were tokenised since it was last called, in whichever process."""
    log, encode = tmp_path / "made", Loader.encode

    def logged(self, role, source, number):
        part = encode(self, role, source, number)
        with log.open("a") as file:
            file.write(f"{role}{number} " if part.rows else "")
        return part

    def since():
        log.touch()
        parts = sorted(log.read_text().split())
        log.unlink()
        return parts

    monkeypatch.setattr(Loader, "encode", logged)
    return since


def uncached(config, tokenizer=BYTES):
    return contents(load_data(replace(config, cache=False), tokenizer))


def cached(config, tokenizer=BYTES):
    return contents(load_data(config, tokenizer))


def stored(config, pattern):
    (path,) = (Path(config.cache_dir) / "tokens-v1").glob(pattern)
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


def test_the_data_is_what_it_was_before_there_was_a_cache(config):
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
    assert made() == ["train0", "train1", "train2"]
    hash_files = keys._hash_files
    monkeypatch.setattr(Loader, "__init__", lambda *args, **kwargs: pytest.fail("rows were read"))
    monkeypatch.setattr(
        keys,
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
    assert made() == ["eval0"] and found == uncached(other)


def test_several_sources_with_tool_calls_whose_form_depends_on_a_later_part(config, tmp_path):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "?"}, answer]}

    rows = [chat({"a": 1}), *[{"messages": []}] * PART_ROWS, chat({"a": 2.0})]
    (tmp_path / "b.csv").write_bytes(
        "A title\nquestion;answer\ncafé au lait;oui\n".encode("utf-16")
    )
    sources = [str(write_jsonl(tmp_path / "a.jsonl", rows)), str(tmp_path / "b.csv")]
    config = replace(config, train=sources, eval=sources[::-1], max_length=200)
    tokenizer = tokenizer_with(TEMPLATE, ["<end>"])
    assert '{"a": 1.0}' in marked(load_data(config, tokenizer).train[0], tokenizer)
    assert cached(config, tokenizer) == uncached(config, tokenizer)


def test_several_cores_make_each_part_once(config, made, monkeypatch):
    monkeypatch.setattr(build, "cores_of_this_rank", lambda: 3)
    monkeypatch.setattr(build, "BYTES_PER_WORKER", 1)
    found = cached(config)
    assert made() == ["train0", "train1", "train2"] and found == uncached(config)


def test_the_first_bad_row_is_named(config, monkeypatch):
    monkeypatch.setattr(build, "cores_of_this_rank", lambda: 3)
    monkeypatch.setattr(build, "BYTES_PER_WORKER", 1)
    lines = Path(config.train).read_text().splitlines()
    lines[2 * PART_ROWS - 1], lines[2 * PART_ROWS] = '{"prompt": "a"}', "not JSON"
    Path(config.train).write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"line {2 * PART_ROWS}: there is no key 'response'"):
        cached(config)


@pytest.mark.parametrize("tick", [0, 1000], ids=["old file", "new file"])
def test_an_edit_that_keeps_size_and_mtime_is_seen(small, monkeypatch, tick):
    monkeypatch.setattr(stamp, "CLOCK_TICK", tick)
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
    config = replace(small, train=str(tmp_path / "set"), eval=small.train)
    assert len(load_data(config, BYTES).train) == 8
    edit_unnoticeably(file, b"Say 0", b"Say x")
    assert marked(load_data(config, BYTES).train[0]).startswith("Say x")
    write_pairs(tmp_path / "set/train-1.jsonl", 2)
    assert len(load_data(config, BYTES).train) == 10


def test_other_settings_tokenizers_templates_and_libraries_are_seen(small, tmp_path, monkeypatch):
    turns = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    rows = [{"messages": turns, "text": "efg"}]
    chats = str(write_jsonl(tmp_path / "chats.jsonl", rows))
    config = replace(small, train=chats, eval=chats)
    cases = [
        (config, tokenizer_with(TEMPLATE)),
        (config, tokenizer_with(TEMPLATE, ["<end>"])),
        (config, tokenizer_with(TEMPLATE.replace(":", "="))),
        (replace(config, max_length=25), tokenizer_with(TEMPLATE)),
        (replace(config, text_key="text"), tokenizer_with(TEMPLATE)),
        (replace(config, text_key="text"), tokenizer_with(TEMPLATE, wraps="<s> $A")),
    ]
    found = [cached(*case) for case in cases]
    assert found == [uncached(*case) for case in cases]
    assert len({each["fingerprint"] for each in found}) == len(cases)
    before = keys.software_key()
    (tmp_path / "tokenizers-99.dist-info").mkdir()
    (tmp_path / "tokenizers-99.dist-info/METADATA").write_text("Name: tokenizers\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert keys.software_key() != before


def test_a_template_is_cached_only_if_its_date_is_fixed(small):
    fixed = "{% if strftime_now is defined %}{{ strftime_now('%d') }}{% endif %}"
    cached(small, tokenizer_with(fixed + TEMPLATE))
    with pytest.warns(UserWarning, match="may print today's date"):
        cached(small, tokenizer_with("{% set f = '%d' %}{{ strftime_now(f) }}" + TEMPLATE))


def test_data_that_changes_while_it_is_read_is_not_stored(small, monkeypatch):
    encode, original = Loader.encode, cached(replace(small, cache=False))

    def edit_first(self, *args):
        file = Path(small.train)
        file.write_text(file.read_text().replace("Say 3", "Say x"))
        return encode(Loader(small, BYTES, None), *args)

    parent = os.getpid()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="changed while"):
        patch.setattr(
            Loader, "encode", lambda *a: (encode if os.getpid() == parent else edit_first)(*a)
        )
        cached(small)
    edit_unnoticeably(Path(small.train), b"Say x", b"Say 3")
    assert cached(small) == original


def test_a_full_disk_gives_a_note_and_its_room_back(config, monkeypatch):
    write_whole = once._write_whole

    def fill_up(path, write):
        def fail(writer):
            write(writer)
            raise OSError(errno.ENOSPC, "No space left on device")

        write_whole(path, fail if path.name.startswith("train-") else write)

    monkeypatch.setattr(once, "_write_whole", fill_up)
    with pytest.warns(UserWarning, match="is not used.*No space left"):
        assert cached(config) == uncached(config)
    assert not list(Path(config.cache_dir).glob("*/train-*.part*"))


def test_nothing_is_written_unless_a_folder_is_given(small, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALE_BEMA_CACHE_DIR", small.cache_dir)
    cached(replace(small, cache_dir=None))
    cached(replace(small, cache=False))
    assert not (tmp_path / "tokens").exists()


@pytest.mark.parametrize("name", ["train-*", "split-*", "stamp-*"])
@pytest.mark.parametrize("damage", ["flipped", "truncated"])
def test_a_damaged_file_is_made_again(config, name, damage):
    expected = cached(config)
    path = stored(config, name)
    intact = path.read_bytes()
    if damage == "flipped":
        flip(path, len(intact) // 3)
    else:
        path.write_bytes(intact[:-100])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is damaged, and is made again")
        assert cached(config) == expected
    assert path.read_bytes() == intact


def test_damage_under_a_run_whose_data_has_changed_is_an_error(config):
    data = load_data(config, BYTES)
    flip(stored(config, "train-*"), 0)
    edit_unnoticeably(Path(config.train), b"Say 3", b"Say x")
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(InputError, match="has changed"):
        contents(data)


def test_no_flipped_byte_and_no_other_file_goes_unnoticed(tmp_path):
    def write(writer):
        writer.add("bytes", b"\0" * (BLOCK + 5))
        writer.add_json("value", [1, 2])

    def read(path):
        file = CheckedFile(path)
        return file.array("bytes", "u1")[:].tobytes(), file.json("value")

    path = tmp_path / "file"
    once.make(path, write)
    assert read(path) == (b"\0" * (BLOCK + 5), [1, 2])
    for position in (0, *range(BLOCK - 1, path.stat().st_size)):
        flip(path, position)
        with pytest.raises(Damaged):
            read(path)
        flip(path, position)
    with pytest.raises(Damaged):
        read(path.rename(tmp_path / "other"))


def test_the_stored_order_is_the_order_even_if_damaged_or_not_writable(small, monkeypatch):
    size, order = 5000, load_data(small, BYTES).make_order
    expected = Order(size, 7).take(10, size)
    assert order(size, 7).take(10, size) == expected
    with monkeypatch.context() as patch:
        patch.setattr("numpy.argsort", lambda *args, **kwargs: pytest.fail("sorted again"))
        assert order(size, 7).take(10, size) == expected
    flip(stored(small, "order-*-0"), 100)
    with pytest.warns(UserWarning, match="damaged"):
        assert order(size, 7).take(10, size) == expected
    shutil.rmtree(small.cache_dir)
    assert order(size, 8).take(0, 9) == Order(size, 8).take(0, 9)
