import pytest

from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A small model with dropout, 23 training examples and 7 held-out ones."""
    folder = tmp_path_factory.mktemp("inputs")
    on_ranks(1, runs.small_model, folder / "model")
    on_ranks(1, runs.small_model, folder / "dropout", attention_dropout=0.2)
    runs.write_sums(folder / "train.jsonl", 23)
    runs.write_sums(folder / "test.jsonl", 7, start=100)
    return folder


@pytest.fixture(scope="session")
def whole(inputs, tmp_path_factory):
    """An uninterrupted run on 2 ranks, with a checkpoint at every step."""
    folder = tmp_path_factory.mktemp("whole")
    runs.run(2, runs.flags(inputs, folder, *runs.BEMA, "--save_every", 1, "--keep_checkpoints", 9))
    # So that equal weights in bema/ mean that every part of the state is equal.
    assert runs.record(folder / "bema")["mix"].keys() >= {"power", "wide", "initial"}
    return folder
