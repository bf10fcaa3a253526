"""The end of a run: the splits, the verdict, and the folder."""

import json
import math
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.errors import CheckpointError
from scale_bema.hook import reporting
from scale_bema.hook.finish import CannotScore, HeldOut, Score, claim_outputs, finish
from tests.averaging.scripted import read, scripted
from tests.contract.suite import exported

LIVE, POWER = 4.0, 3.5


def trained(*values, **settings):
    """By default, its one weight is LIVE and has the average POWER."""
    model, optimizer, bema = scripted([0.0], method="power", gamma=1, **settings)
    for value in values or (2.0, LIVE):
        optimizer.step([[value]])
    return model, optimizer, bema


def squared_errors(model, targets, **options):
    def score(rows):
        return Score(float(np.mean((model[0].item() - targets[rows]) ** 2)), len(rows))

    return HeldOut(len(targets), score, **options)


def splits(units, **options):
    return HeldOut(units, None, **options).splits()


def shipped(folder):
    record = json.loads((folder / "scale_bema.json").read_text())
    return exported(folder)["0"].item(), record


@given(units=st.integers(1, 5000))
def test_the_splits_are_apart_and_bounded_and_each_part_of_the_data_is_in_both(units):
    both = splits(units)
    selection, test = both.selection, both.test
    assert len(selection) == min(max(units // 4, 1), 256, units - 1)
    assert len(test) == min(units - len(selection), 1024)
    assert len({*selection, *test}) == len(selection) + len(test)
    for rows in (selection, test) if units >= 100 else ():
        per_fifth = np.bincount(np.array(rows) * 5 // units, minlength=5)
        assert np.abs(per_fifth - len(rows) / 5).max() <= 3


def test_labels_that_take_turns_are_all_selected():
    assert np.bincount(np.array(splits(400).selection) % 4).min() > 15


def test_large_batches_still_leave_groups_for_the_standard_error():
    both = splits(100, unit_examples=4096)
    assert (len(both.selection), len(both.test_groups)) == (1, 16)


def test_one_folder_holds_the_fit_and_its_verdict(tmp_path):
    model, _, bema = trained()
    targets = np.sort(np.random.default_rng(0).normal(3.3, 0.5, 800))
    verdict = finish(bema, tmp_path, squared_errors(model, targets))
    weight, record = shipped(tmp_path / "bema")
    assert [path.name for path in tmp_path.iterdir()] == ["bema"]
    assert weight == pytest.approx(3.3, abs=0.05) and read(model, bema)[0] == weight

    test = targets[splits(800).test]
    gains = (LIVE - test) ** 2 - (weight - test) ** 2
    assert record["verdict"]["test"]["gain"] == pytest.approx(gains.mean())
    assert verdict.test.standard_error == pytest.approx(gains.std() / math.sqrt(600), rel=0.4)
    first, *_, last = verdict.lines(tmp_path)
    assert first == f"Ship {tmp_path / 'bema'}"
    assert f"a gain of {gains.mean():.4f} ± " in last and "noise" not in last


@pytest.mark.parametrize(("count", "spread"), [(400, 10), (12, 0)])
def test_a_gain_may_be_within_noise(count, spread, tmp_path):
    model, _, bema = trained()
    targets, test = np.full(count, POWER), splits(count).test
    noise = np.random.default_rng(0).normal(0, spread, len(test))
    targets[test] += noise - noise.mean()
    verdict = finish(bema, tmp_path, squared_errors(model, targets))
    assert verdict.test.gain == pytest.approx(0.25)
    assert verdict.lines(tmp_path)[-1].endswith("within noise." if count > 20 else "be sure.")


@pytest.mark.parametrize("count", [1, 100])
def test_weights_that_lose_on_the_test_split_are_not_shipped(count, tmp_path):
    model, _, bema = trained()
    targets = np.full(count, LIVE)
    targets[splits(count).selection] = 3.3
    verdict = finish(bema, tmp_path, squared_errors(model, targets))
    weight, record = shipped(tmp_path / "bema")
    assert (weight, record["weights"], read(model, bema)[0]) == (LIVE, "live", LIVE)
    assert "holds the live weights" in verdict.lines(tmp_path)[1]
    assert "worse by" in verdict.lines(tmp_path)[-1]


@pytest.mark.parametrize("on_selection", [3.0, LIVE, math.nan])
def test_the_power_average_ships_unless_the_fit_clearly_beats_it(on_selection, tmp_path):
    model, _, bema = trained()
    noise = np.random.default_rng(0).normal(0, 2, 30)
    targets = np.full(40, on_selection)
    targets[splits(40).test] = 3.2 + noise - noise.mean()  # so 3.0 is a little better than POWER
    verdict = finish(bema, tmp_path, squared_errors(model, targets))
    assert shipped(tmp_path / "bema")[0] == POWER
    assert verdict.test.gain == pytest.approx(0.8**2 - 0.3**2)


def test_examples_that_no_weights_can_score_are_not_counted(tmp_path):
    model, _, bema = trained()
    targets = np.full(128, POWER)
    targets[splits(128).test_groups[0]] = math.nan
    verdict = finish(bema, tmp_path, squared_errors(model, targets))
    assert (verdict.test.examples, verdict.test.gain) == (90, pytest.approx(0.25))


def test_a_verdict_stays_with_its_weights_until_the_run_goes_on(tmp_path):
    _, _, bema = trained()
    claim_outputs(bema, tmp_path / "bema")
    finish(bema, tmp_path, "none")
    bema.export(tmp_path / "bema", max_file_bytes=1)
    assert shipped(tmp_path / "bema")[1]["verdict"]["step"] == 2
    claim_outputs(bema, tmp_path / "bema")
    weight, record = shipped(tmp_path / "bema")
    assert (weight, record["verdict"]) == (POWER, None)


def test_a_metric_that_is_no_mean_is_measured_on_the_whole_test_split(tmp_path):
    model, _, bema = trained()

    def score(rows):
        if len(rows) < 10:
            raise CannotScore("too few")
        return Score(len(rows) - abs(model[0].item() - POWER), len(rows))

    verdict = finish(bema, tmp_path, HeldOut(100, score, maximize=True, is_mean=False))
    assert (verdict.test.score, verdict.test.gain, verdict.test.standard_error) == (75, 0.5, None)


@pytest.mark.parametrize("held_out", ["there is none", HeldOut(9, lambda _: Score(math.nan, 1))])
def test_without_a_score_it_ships_the_power_average_and_no_earlier_fit(held_out, tmp_path):
    model, _, bema = trained()
    bema.tune(lambda: abs(model[0].item() - 3.8))
    verdict = finish(bema, tmp_path, held_out)
    assert shipped(tmp_path / "bema")[0] == POWER
    assert verdict.lines(tmp_path)[-1].startswith("Nothing was tuned: ")


def test_a_failed_write_raises_and_leaves_the_earlier_verdict_whole(tmp_path, monkeypatch):
    _, optimizer, bema = trained()
    finish(bema, tmp_path, "none")
    optimizer.step([[9.0]])

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        finish(bema, tmp_path, "none")
    weight, record = shipped(tmp_path / "bema")
    assert (weight, record["verdict"]["step"]) == (POWER, 2)


def test_a_run_replaces_only_what_it_goes_on_from(tmp_path):
    out = tmp_path / "out"

    def launch(resume, *values):
        _, optimizer, bema = scripted([values[0]], method="power", gamma=1)
        if resume:
            bema.load(tmp_path / resume)
        claim_outputs(bema, out / "bema")
        for value in values[1:]:
            optimizer.step([[value]])
        bema.save(tmp_path / f"at-{values[-1]:g}")
        finish(bema, out, "none")
        return {path.name: shipped(path)[1]["step"] for path in out.iterdir()}

    assert launch(None, 0.0, 1.0) == {"bema": 1}
    assert launch("at-1", 1.0, 2.0, 3.0) == {"bema": 3}
    with pytest.warns(UserWarning, match="another run"):  # a fork from before its end
        assert launch("at-1", 1.0, 4.0) == {"bema": 2, "bema.old1": 3}
    with pytest.warns(UserWarning, match="another run"):
        assert launch("at-3", 3.0, 7.0)["bema.old2"] == 2  # the first branch, past that fork's end
    with pytest.warns(UserWarning, match="another run"):
        assert launch(None, 0.0, 5.0) == {"bema": 1, "bema.old1": 3, "bema.old2": 2, "bema.old3": 4}
    with pytest.warns(UserWarning, match="another run"):  # the first run again, past the second
        assert launch("at-3", 3.0, 6.0)["bema.old4"] == 1


def test_work_that_takes_a_while_says_how_long_is_left(monkeypatch, capsys):
    monkeypatch.setattr(reporting, "FIRST_SECONDS", 0.3)
    printed = ""
    with reporting.heartbeat("Tuning", 4) as advance:
        advance(1)
        for _ in range(3000):
            if printed := capsys.readouterr().out:
                break
            time.sleep(0.01)
    assert (
        printed.startswith("Tuning: 25% after ")
        and printed.endswith(" left\n")
        and printed.count("\n") == 1
    )
