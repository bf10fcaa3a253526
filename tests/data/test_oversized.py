"""Very long rows work, and files that unpack hugely are refused."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import zipfile

import pytest

from scale_bema.data import tokenization
from scale_bema.data.embedded import EOS, embedded_texts
from scale_bema.data.readers import files, json_rows
from scale_bema.errors import InputError
from tests.data.helpers import load, write_jsonl

PACKERS = {"gz": gzip, "bz2": bz2, "xz": lzma}
PROSE = " ".join(embedded_texts()[:60])


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(files, "FREE_BYTES", 500_000)
    monkeypatch.setattr(files, "FREE_LINES", 10_000)


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("content", [b"a" * 2_000_000, b"\n" * 400_000], ids=["bytes", "lines"])
def test_a_file_that_unpacks_hugely_is_refused(tmp_path, low_limits, suffix, content):
    (tmp_path / f"a.txt.{suffix}").write_bytes(PACKERS[suffix].compress(content))
    with pytest.raises(InputError, match=rf"a\.txt\.{suffix} unpacks to over [\d,]+ times"):
        load(tmp_path / f"a.txt.{suffix}")


@pytest.mark.parametrize("suffix", PACKERS)
def test_prose_may_be_of_any_size(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(files, "FREE_BYTES", 0)
    (tmp_path / f"a.txt.{suffix}").write_bytes(PACKERS[suffix].compress(PROSE.encode()))
    assert sum(e.response_len for e in load(tmp_path / f"a.txt.{suffix}").train) == len(PROSE)


@pytest.mark.slow
def test_parquet_files_and_dataset_folders_that_unpack_hugely(tmp_path, low_limits, datasets):
    import pyarrow.parquet

    for name, texts in (("cell", ["a" * 9_000_000]), ("repeats", ["a" * 10_000] * 2_000)):
        table = pyarrow.table({"text": texts})
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet", compression="zstd")
    row = json.dumps({"text": "a" * 2_000_000})
    for name in ("gz", "zip"):
        (tmp_path / name).mkdir()
    (tmp_path / "gz/train.jsonl.gz").write_bytes(gzip.compress(row.encode()))
    with zipfile.ZipFile(tmp_path / "zip/train.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.jsonl", row)
    for name in ("cell.parquet", "repeats.parquet", "gz", "zip"):
        with pytest.raises(InputError, match=f"{name}.* unpacks to over"):
            load(tmp_path / name)


def test_a_document_of_empty_objects_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "FREE_BRACKETS", 100)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "a"}] * 200}))
    assert len(load(tmp_path / "a.json").train) == 200
    (tmp_path / "a.json").write_text(json.dumps({"data": [{}] * 200}))
    with pytest.raises(InputError, match=r"a\.json has over 100 objects and lists"):
        load(tmp_path / "a.json")


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_a_row_tokenised_in_windows_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    prompt, response = PROSE[:2500] + "\n", PROSE[2500:] + " 漢字😀" * 300 + " " + "7" * 3000
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = getattr(pre_tokenizers, kind)()
    trainer = trainers.BpeTrainer(vocab_size=300, max_token_length=6, show_progress=False)
    backend.train_from_iterator([prompt + response], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "response": response}])
    (whole,) = load(path, tokenizer, max_length=99_999).train

    monkeypatch.setattr(tokenization, "WINDOW", 501)
    monkeypatch.setattr(tokenization, "MARGIN", 50)
    (pieced,) = load(path, tokenizer, max_length=99_999).train
    assert pieced.tokens[:-1].tolist() == tokenizer(prompt + response)["input_ids"]
    assert pieced.prompt_len == whole.prompt_len and pieced.loss_mask.all()


CAPPED = """
import resource, sys
from scale_bema.data import DataConfig, embedded, load_data

def load(path):
    return load_data(DataConfig(train=path, eval=sys.argv[1]), embedded.embedded_tokenizer())

load(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000,) * 2)
print(sum(example.response_len for example in load(sys.argv[2]).train))
try:
    load(sys.argv[3])
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_in_little_memory_a_long_row_works_and_a_large_document_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Each thread takes address space.
    short = write_jsonl(tmp_path / "short.jsonl", [{"text": "ab"}])
    long = write_jsonl(tmp_path / "long.jsonl", [{"text": "word " * 600_000}])
    (tmp_path / "large.json").write_text('{"data": [' + '{"a":[]},' * 2_400_000 + "{}]}")
    command = [sys.executable, "-c", CAPPED, short, long, tmp_path / "large.json"]
    count, error = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert count == "3000000" and "large.json does not fit in the memory" in error
