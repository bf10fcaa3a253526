"""Local folders go through the same `datasets` calls as hub names do."""

import pytest

from scale_bema.data import DataConfig, load_data
from scale_bema.errors import InputError
from tests.data.helpers import BYTES, load, marked, read, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("datasets")]

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy-train.jsonl}
  - {split: test, path: easy-test.jsonl}
- config_name: hard
  data_files:
  - {split: a, path: hard-a.jsonl}
  - {split: b, path: hard-b.jsonl}
---
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "sums"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    for name in ("easy-train", "easy-test", "hard-a", "hard-b"):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": name, "response": n} for n in "12"])
    return folder


def test_each_role_takes_its_usual_split(folder):
    source = f"{folder},subset=easy"
    data = load_data(DataConfig(train=source, eval=source), BYTES)
    assert marked(data.train[0]) == "easy-train\n«1$»"
    assert marked(data.eval[0]) == "easy-test\n«1$»"


def test_a_subset_and_a_slice_of_a_split(folder):
    assert read(f"{folder},subset=hard,split=b[1:]") == ["hard-b\n«2$»"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "easy.*hard"),
        (",subset=medium", "medium"),
        (",subset=hard", "has the splits 'a', 'b'"),
        (",subset=easy,split=dev", "dev"),
        (",config=easy", "cannot use the option 'config=easy'"),
    ],
)
def test_a_choice_that_is_missing_or_wrong_is_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        load(f"{folder}{options}")


def test_the_encoding_applies_to_a_folders_files(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.csv").write_bytes("text\nun café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"train.csv, line 2: .*--data\.encoding"):
        load(tmp_path / "set")
    assert read(tmp_path / "set", encoding="cp1252") == ["u«n café$»"]
    assert read(tmp_path / "set", encoding="cp1251") == ["u«n cafй$»"]


def test_a_byte_order_mark_in_a_folders_text_is_not_trained_on(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.txt").write_text("café\n", encoding="utf-8-sig")
    assert read(tmp_path / "set") == ["c«afé$»"]


def test_folders_written_by_save_to_disk(tmp_path, datasets):
    turns = [{"role": "user", "content": "a", "name": "x"}, {"role": "assistant", "content": "b"}]
    rows = datasets.Dataset.from_list([{"messages": turns}])
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(dev=rows).save_to_disk(tmp_path / "many")
    for source in ("one", "many", "many,split=dev"):
        assert read(tmp_path / source) == ["User: a\nAssistant:« b$»"]
    with pytest.raises(InputError, match="no split 'test'"):
        load(tmp_path / "many,split=test")
    with pytest.raises(InputError, match="takes no option"):
        load(tmp_path / "one,split=test")


@pytest.mark.parametrize(("rank", "shown"), [("0", True), ("1", False)])
def test_only_rank_0_shows_progress_bars(folder, datasets, monkeypatch, capsys, rank, shown):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("TQDM_POSITION", "-1")  # Has `datasets` draw them without a terminal.
    were_off = datasets.are_progress_bars_disabled()
    datasets.enable_progress_bars()
    try:
        load(f"{folder},subset=easy")
        assert ("Generating train split" in capsys.readouterr().err) == shown
        assert not datasets.are_progress_bars_disabled()
    finally:
        if were_off:
            datasets.disable_progress_bars()
