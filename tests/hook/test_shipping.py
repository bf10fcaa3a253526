"""What a run's last lines say."""

import json

import pytest

from scale_bema.hook import shipping
from scale_bema.run_folder.tuning_record import read_record
from tests.averaging.scripted import scripted
from tests.contract.suite import exported


@pytest.mark.parametrize(
    ("held_out", "choosing"), [(0, 0), (1, 0), (2, 1), (7, 1), (400, 100), (10**6, 256)]
)
def test_a_bounded_quarter_chooses_and_some_are_left_to_check(held_out, choosing):
    assert shipping.tuning_examples(held_out) == choosing


@pytest.mark.parametrize(
    ("best", "tuned", "options", "ship", "ending"),
    [
        (3.5, 1.75, {}, "RUN/tuned, which holds the power average", "a gain of 0.2500."),
        (3.5, 2.25, {"maximize": True}, "RUN/tuned, which holds the", "a gain of 0.2500."),
        (
            3.5,
            2.00001,
            {},
            "the last step, not RUN/tuned",
            "2.00001 against 2.00000 for the live weights.",
        ),
        (4, 2, {}, "RUN/tuned, which holds the live weights", "with no gain."),
        (3.5, 1.75, {"unseen_examples": 19}, "RUN/tuned", "are better. Hold out more."),
    ],
)
def test_the_last_lines(best, tuned, options, ship, ending, tmp_path):
    model, optimizer, bema = scripted([0.0], method="power", gamma=1)
    for value in (2.0, 4.0):  # weighed 1 to 3
        optimizer.step([[value]])
    tuning = bema.tune(lambda: abs(model[0].item() - best))
    facts = {"step": 2, "examples": 5, "unseen_examples": 20, "unseen": {"live": 2, "tuned": tuned}}
    outcome = shipping.Outcome(tuning, **facts | options)
    lines = shipping.ship_tuned(bema, tmp_path, outcome, None, "the last step")
    assert lines[0].replace(str(tmp_path), "RUN").startswith(f"Ship {ship}")
    assert lines[-1].endswith(ending)
    assert exported(tmp_path / "tuned")["0"].item() == best
    assert read_record(tmp_path).unseen == outcome.unseen
    assert shipping.why_not_tune(tmp_path) is None


@pytest.mark.parametrize("name", ["watts.json", "scale_bema.json"])
def test_a_folder_named_power_that_the_user_made_stays(name, tmp_path):
    (tmp_path / "power").mkdir()
    (tmp_path / "power" / name).write_text(json.dumps({"checkpoints": [1]}))
    _, optimizer, bema = scripted([0.0], method="power")
    optimizer.step([[1.0]])
    assert "was not written" in shipping.ship_untuned(bema, tmp_path, "why", None, checked=True)[-1]
    assert [path.name for path in (tmp_path / "power").iterdir()] == [name]


def test_a_power_average_without_an_update_is_not_shipped(tmp_path):
    bema = scripted([0.0], method="power")[2]
    lines = shipping.ship_untuned(bema, tmp_path, "why", None, checked=False)
    assert len(lines) == 2 and lines[-1].endswith("ship the live weights.")
    assert not list(tmp_path.iterdir())
