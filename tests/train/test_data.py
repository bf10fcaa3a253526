"""A run's data on several ranks: shared work, signals, kills, unusable caches and weights."""

import os
import re
import signal
import time
from itertools import pairwise

import pytest
import torch

from scale_bema.data import Order
from tests.data.helpers import write_jsonl
from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train import plain, runs

pytestmark = pytest.mark.slow

ALL_PARTS = ["test1", "test4", "train1", "train4", "train10", "train22"]


def launch(argv, log, send=None):
    """Logs the first line of each part that is made. On reaching the third it may `send` a signal
    to its rank, and then takes far longer than any test may.
    """
    from scale_bema.data import mapping

    rank, encode = os.getpid(), mapping._encode

    def parts(source):
        rows = list(source.rows())
        for start, end in pairwise([0, 3, 9, 21, 99]):
            if rows[start:end]:
                yield rows[start:end], f"part{start}", 0

    def logged(numbers):
        part = re.sub(r".*/(\w+)\.jsonl, line ", r"\1", mapping._part[1][0].where)
        if send and part == "train10":
            os.kill(rank, send)
            time.sleep(1000)
        with log.open("a") as file:
            file.write(f"{part} ")
        return encode(numbers)

    mapping._parts, mapping._encode = parts, logged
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
    assert log.read_text().split() == ["train1", "train4"]
    assert on_ranks(2, launch, argv, log, signal.SIGTERM) == [None, None]
    assert (folder / "stopped").exists()
    on_ranks(2, launch, [*argv, "--exit_after_steps", 3], log)
    assert made(log) == sorted(ALL_PARTS)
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


def test_a_resumed_run_keeps_its_length_and_evaluates_nothing_that_it_trained_on(
    inputs, tmp_path, capsys
):
    argv = runs.flags(inputs, tmp_path / "run", "--exit_after_steps", 2)
    runs.run(1, [*argv, "--data.max_length", 20])
    overlapping = tmp_path / "overlapping.jsonl"
    runs.write_sums(overlapping, 7, start=20)
    argv[argv.index("--data.eval") + 1] = overlapping
    capsys.readouterr()
    runs.run(1, argv)
    said = capsys.readouterr().out
    assert "Resuming after step 2" in said and "truncated to 20 tokens" in said
    assert "train: 23 examples" in said and "eval: 4 examples" in said
    assert "give --resume_from" in runs.refusal(1, [*argv, "--data.max_length", 21])

    # On other data, nobody has asked for a cut.
    argv[argv.index("--data.train") + 1] = inputs / "test.jsonl"
    runs.run(1, [*argv, "--resume_from", tmp_path / "run", "--output_dir", tmp_path / "next"])
    assert "truncated" not in capsys.readouterr().out.rpartition("Reading the data")[2]


def plain_losses(folder, batches):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4), []
    for texts in batches:  # all of one length
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts])
        loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_weighted_sources_train_as_in_a_plain_loop_through_a_kill(inputs, tmp_path):
    texts = {"a": [f"a{n}a" for n in range(4)], "b": [f"b{n}b" for n in range(9)]}
    argv = runs.flags(inputs, tmp_path / "whole", *runs.BEMA, "--save_every", 2)
    del argv[argv.index("--data.train") : argv.index("--data.eval")]
    for name, rows in texts.items():
        argv += [
            "--data.train",
            write_jsonl(tmp_path / f"{name}.jsonl", [{"text": t} for t in rows]),
        ]
    runs.run(2, [*argv, "--data.weights", "3,1"])

    streams = {
        name: iter([rows[index] for index in Order(len(rows), seed).take(0, 30)])
        for seed, (name, rows) in enumerate(texts.items())
    }
    taken = [next(streams[name]) for name in "aaba" * 8]
    batches = [taken[start : start + 5] for start in range(0, 30, 5)]
    (expected,) = on_ranks(1, plain_losses, inputs / "model", batches)
    losses = runs.curve(tmp_path / "whole", "train/loss")
    assert list(losses.values()) == pytest.approx(expected, abs=1e-4)

    argv += ["--output_dir", tmp_path / "cut", "--async_save", "false"]
    with pytest.raises(RankFailed):
        on_ranks(2, plain.launch_and_die_in, 4, [*argv, "--data.weights", "3,1"])
    assert runs.saved_steps(tmp_path / "cut") == ["step-00000002"]
    assert "data.weights was [3, 1] on [4, 9] examples and is now not set" in runs.refusal(1, argv)
    runs.run(2, [*argv, "--data.weights", "0.75,0.25"])
    runs.assert_same_run(tmp_path / "cut", tmp_path / "whole")
