import bz2
import csv
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data.rows import MAX_ROW_CHARACTERS
from scale_bema.errors import InputError
from tests.data.helpers import load, read, write_jsonl

ROWS = [{"question": "Café?", "answer": 'Oui, "thé";\nnon'}, {"question": "Bond", "answer": "007"}]
EXPECTED = ['Café?\n«Oui, "thé";\nnon$»', "Bond\n«007$»"]
CELL = '"Oui, ""thé"";\nnon"'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
TABLE = f"question,answer\nCafé?,{CELL}\nBond,007\n"
OTHERS = ["utf-16", "utf-16-le", "cp1252"]
CLEAN = {"a.jsonl": LINES, "a.json": ARRAY, "a.csv": TABLE}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    ("saved", "given", "newline"),
    [
        ("utf-8", None, "\r"),
        ("utf-8-sig", None, "\r\n"),
        ("utf-8-sig", "UTF8", "\n"),
        *[(encoding, encoding, "\r\n") for encoding in OTHERS],
    ],
)
def test_encodings_and_line_endings_change_nothing(tmp_path, name, newline, saved, given):
    (tmp_path / name).write_text(CLEAN[name], encoding=saved, newline=newline)
    assert read(tmp_path / name, encoding=given) == EXPECTED


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", OTHERS)
def test_another_encoding_must_be_named(tmp_path, name, encoding):
    (tmp_path / name).write_text(CLEAN[name], encoding=encoding)
    with pytest.raises(InputError, match=rf"{name}, line \d: .*--data.encoding"):
        load(tmp_path / name)


@pytest.mark.parametrize(("suffix", "packed"), [("", bytes), (".gz", gzip.compress)])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stray_byte_is_refused_with_its_line(tmp_path, suffix, packed, newline):
    lines = ["thé \ufffd".encode()] * 2000 + [b"caf\xe9", b"end"]
    (tmp_path / f"a.txt{suffix}").write_bytes(packed(newline.join(lines)))
    with pytest.raises(InputError, match="line 2001: the byte 0xe9 is not utf-8"):
        load(tmp_path / f"a.txt{suffix}")


def test_a_named_encoding_is_as_strict(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9\nno\x81")
    with pytest.raises(InputError, match="line 2: the byte 0x81 is not cp1252"):
        load(tmp_path / "a.txt", encoding="cp1252")


def test_a_row_that_mentions_an_encoding_does_not_choose_the_files(tmp_path):
    (tmp_path / "a.txt").write_text("<meta charset=windows-1252> un café\n", encoding="utf-8")
    assert read(tmp_path / "a.txt") == ["<«meta charset=windows-1252> un café$»"]


SAVED = {
    "blank-lines.jsonl": "\n" + LINES.replace("}\n", "}\n \n\n"),
    "no-last-newline.jsonl": LINES.rstrip(),
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{"),
    "mixed-case.JSONL": LINES.replace("question", "Question", 1).replace("answer", "ANSWER "),
    "array.jsonl": ARRAY,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.json": LINES,
    "minified.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({k: {i: row[k] for i, row in enumerate(ROWS)} for k in ROWS[0]}),
    "semicolons.csv": f"Question;ANSWER\nCafé?;{CELL}\nBond;007\n",
    "tabs.tsv": f"question\tanswer\nCafé?\t{CELL}\nBond\t007\n",
    "hint.csv": f"sep=;\nquestion;answer\nCafé?;{CELL}\nBond;007\n",
    "title.csv": "Questions, second draft\n\n" + TABLE,
    "empty-rows.csv": f"\nquestion,answer,,\n,,,\nCafé?,{CELL},,\n\nBond,007\n,\n",
    "spaced.csv": f"question, answer\nCafé?, {CELL}\nBond, 007\n",
    "indexed.csv": f",answer,question\n0,{CELL},Café?\n1,007,Bond\n",
    "joined.csv": TABLE.replace("Bond", "question,answer\nBond"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_text(SAVED[name], encoding="utf-8")
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, suffix, module):
    path, packed = tmp_path / f"a.jsonl.{suffix}", module.compress(LINES.encode())
    path.write_bytes(packed)
    assert read(path) == EXPECTED
    path.write_bytes(packed[:-12])
    with pytest.raises(InputError, match="Cannot read"):
        load(path)


@pytest.mark.slow
def test_parquet(tmp_path):
    import pyarrow
    import pyarrow.parquet

    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    assert read(path) == EXPECTED
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"question": "?"}]), path)
    with pytest.raises(InputError, match="row 3: there is a null for 'answer'"):
        load(path)


def test_a_text_file_has_one_example_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffone \r\n\r\n  two\u2028more\r\n".encode())
    assert read(tmp_path / "a.txt") == ["o«ne$»", " « two\u2028more$»"]


def test_a_glob_is_read_in_order_and_a_name_with_brackets_is_no_glob(tmp_path):
    write_jsonl(tmp_path / "b.jsonl", ROWS[1:])
    write_jsonl(tmp_path / "a[1].jsonl", ROWS[:1])
    assert read(tmp_path / "*.jsonl") == EXPECTED
    assert read(tmp_path / "a[1].jsonl") == EXPECTED[:1]


def test_a_skipped_title_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("A title\n" + TABLE, encoding="utf-8")
    assert "line 2 is the header" in "\n".join(load(tmp_path / "a.csv").notes)


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "x" * 140_000)
    assert sum(example.response_len for example in load(tmp_path / "a.csv").train) == 140_000


cells = st.text("ab ,;|\t\"'\né", max_size=8).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_that_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "response"), *rows])
    assert read(path) == [f"{prompt}\n«{response}$»" for prompt, response in rows]


BROKEN = {
    "cut.jsonl": (LINES + '\n{"question": "a', "line 4: not valid JSON"),
    "first.jsonl": ('{"question": "a"\n' + LINES, "line 1: not valid JSON"),
    "key.jsonl": (
        LINES + '{"question": "a", "reply": "b"}',
        "line 3: there is no key 'answer'. Keys found: 'question', 'reply'.",
    ),
    "null.jsonl": (LINES + '{"question": "a", "answer": null}', "line 3: there is a null for"),
    "nan.jsonl": (LINES + '{"question": "a", "answer": NaN}', "line 3: 'answer' must be text"),
    "object.jsonl": ('{"question": "a", "answer": {"b": 1}}', "line 1: 'answer' must be text"),
    "scalar.jsonl": (LINES + "7", "line 3: a row must be a JSON object"),
    "unknown.jsonl": ('{"a": "x", "b": "y"}', "cannot tell what to train on. Keys found: 'a', 'b'"),
    "turns.jsonl": ('[{"role": "user", "content": "hi"}]\n' * 2, "line 1: this row is a single"),
    "surrogate.jsonl": (LINES + '{"question": "a", "answer": "\\ud83d"}', "line 3: '\\ud83d' is"),
    "deep.jsonl": ('{"text": ' + "[" * 200_000, "line 1: the JSON is nested too deeply"),
    "deep.json": ("[" * 200_000, "line 1: the JSON is nested too deeply"),
    "key.json": (ARRAY.replace('"answer": "007"', '"x": 1'), "line 6: there is no key 'answer'"),
    "minified.json": (json.dumps([*ROWS, {"x": 1}]), "line 1, row 3: there is no key"),
    "comma.json": (ARRAY.replace("},", "}"), "line 6: not valid JSON"),
    "cut.json": (ARRAY[:-2], "line 9: not valid JSON"),
    "extra.csv": (TABLE + "a,b,c\n", "line 5: 3 cells, but the header has 2"),
    "short.csv": (TABLE + "a\n", "line 5: there is no key 'answer'"),
    "quote.csv": (TABLE + 'a,"b\nc,d\n', "line 5: not valid CSV"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "line 1: two columns are named 'Answer'"),
    "unknown.csv": ("a;b\n1;2\n", "Keys found: 'a', 'b'"),
    "header.csv": ("question,answer\n", "holds no rows"),
    "empty.jsonl": ("", "holds no rows"),
    "empty.json": ("[]", "holds no rows"),
    "blank.jsonl": ('{"text": " "}', "no usable row: 1 of 1 rows dropped"),
    "cyrillic.txt": ("a\nпривет, как у вас дела\n".encode("cp1251"), "line 2: the byte 0xef"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "not.parquet": (TABLE, "cannot be read as Parquet"),
    "sheet.xlsx": ("PK", "Save a spreadsheet as CSV"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError) as caught:
        load(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)
    assert message in str(caught.value)


def test_single_messages_are_plain_text_on_request(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"role": "user", "content": "hi"}])
    assert read(path, text_key="content") == ["h«i$»"]


def test_a_row_past_the_size_limit_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("ok\n" + "x" * (MAX_ROW_CHARACTERS + 1))
    with pytest.raises(InputError, match="line 2: the row is longer than the limit"):
        load(tmp_path / "a.txt")


def test_control_characters_in_keys_do_not_reach_the_terminal(tmp_path):
    notes = load(write_jsonl(tmp_path / "a.jsonl", [{"text": "ab", "\x1b[2J": 1}])).notes
    assert "not used: '\\x1b[2J'" in notes[0]


def test_a_mistyped_file_is_not_taken_for_a_hub_dataset(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no file or folder trian.jsonl .* mean train.jsonl"):
        load("trian.jsonl")
    with pytest.raises(InputError, match="Only a dataset has a subset"):
        load("train.jsonl,split=test")
