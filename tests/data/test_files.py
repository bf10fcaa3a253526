import bz2
import csv
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data.readers import decoding
from scale_bema.data.rows import MAX_ROW_CHARACTERS
from scale_bema.errors import InputError
from tests.data.helpers import load, read, write_jsonl

ROWS = [{"question": "Café?", "answer": 'Oui, "thé";\nnon'}, {"question": "Bond", "answer": "007"}]
EXPECTED = ['Café?\n«Oui, "thé";\nnon$»', "Bond\n«007$»"]
CELL = '"Oui, ""thé"";\nnon"'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
TABLE = f"question,answer\nCafé?,{CELL}\nBond,007\n"
CLEAN = {"a.jsonl": LINES, "a.json": ARRAY, "a.csv": TABLE}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings_and_line_endings_change_nothing(tmp_path, name, newline, encoding):
    (tmp_path / name).write_text(CLEAN[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == EXPECTED
    named = [note for note in load(tmp_path / name).notes if "is read as" in note]
    assert len(named) == (0 if encoding.startswith("utf-8") else 1)
    assert all(f"{name} is read as {encoding.replace('-', '_')}." in note for note in named)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("sample_bytes", range(400, 460, 4))
def test_the_sample_may_end_inside_a_character(tmp_path, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", sample_bytes)
    (tmp_path / "a.txt").write_text("a 漢字の文章です😀\n" * 40, encoding=encoding)
    assert read(tmp_path / "a.txt") == ["a« 漢字の文章です😀$»"] * 40


def test_a_stray_byte_past_the_sample_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", 400)
    (tmp_path / "a.txt").write_bytes(b"plain words\n" * 2000 + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"a\.txt is only partly utf_8 .*0xe9"):
        load(tmp_path / "a.txt")


def test_utf8_with_a_stray_byte_is_taken_for_cp1252_and_the_run_says_so(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"plain words\n" * 20 + "thé\n".encode() + b"caf\xe9\n")
    assert read(tmp_path / "a.txt")[-2:] == ["t«hÃ©$»", "c«afé$»"]
    assert "a.txt is read as cp1252" in load(tmp_path / "a.txt").notes[0]


@given(
    st.lists(
        st.sampled_from(["86×66=", "9÷3", "x²", "ää", "£5 – “é”", "20°", "½", "\n"]), min_size=1
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_text_that_is_no_prose_is_read_as_it_was_written(tmp_path_factory, parts, encoding):
    path, text = tmp_path_factory.getbasetemp() / "any.txt", " ".join(parts) * 30
    path.write_text(text, encoding=encoding)
    with decoding.open_text(path, []) as file:
        assert file.read() == text


def test_cp1252_may_be_dense_with_accents(tmp_path):
    text = "Mitä kuuluu?,Hyvää päivää\nMissä järvi on?,Se on täällä lähellä.\n" * 20
    (tmp_path / "a.csv").write_text(text, encoding="cp1252")
    with decoding.open_text(tmp_path / "a.csv", []) as file:
        assert file.read() == text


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


def test_guesses_about_a_file_are_reported(tmp_path):
    (tmp_path / "a.csv").write_text("A title\n" + TABLE, encoding="cp1252")
    notes = "\n".join(load(tmp_path / "a.csv").notes)
    assert "a.csv is read as cp1252" in notes
    assert "line 2 is the header" in notes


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
    "mixed.txt": ("é\n".encode() + b"caf\xe9\x81\n", "is not UTF-8"),
    "cyrillic.txt": ("a\nпривет, как у вас дела сегодня\n".encode("cp1251"), "is not UTF-8"),
    "unmarked.txt": ("text".encode("utf-16-le"), "UTF-16 with no byte order mark"),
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
