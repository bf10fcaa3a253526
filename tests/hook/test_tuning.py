"""The search over α and averages."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema import BEMAConfig
from scale_bema.errors import InputError, NonFiniteError
from tests.averaging.scripted import read, scripted


def line(**options):
    """A hook whose first weight, read at any α, is 0.5 + α. The live weights are off that line."""
    model, optimizer, bema = scripted([0.0, 0.0], update_freq=1, decay=0.5, **options)
    optimizer.step([[1.0, 0.0]])
    optimizer.step([[0.5, 0.0]])
    with torch.no_grad():
        model[0].copy_(torch.tensor([1.0, 1.0]))
    return model, bema


@pytest.mark.parametrize("optimum", [-1.5, -1, -0.3, 0.03, 0.25, 0.45, 0.9, 1.5])
@pytest.mark.parametrize(("quartic", "maximize"), [(0, False), (0.1, True)])
def test_finds_the_best_alpha_of_a_smooth_loss_in_a_few_swaps(optimum, quartic, maximize):
    model, bema = line()

    def score():
        off = model[0][0] - 0.5 - optimum
        return (-1 if maximize else 1) * (off**2 + quartic * off**4).detach()

    before = bema.state_bytes
    tuning = bema.tune(score, maximize=maximize)
    assert read(model, bema, tuning.best)[0][0] - 0.5 == pytest.approx(optimum, abs=0.08)
    assert len(tuning.trials) <= 7
    assert model[0].tolist() == [1, 1]
    assert bema.state_bytes == before


@given(scores=st.lists(st.floats(-1e6, 1e6) | st.just(math.nan), min_size=6, max_size=6))
def test_whatever_the_scores_the_winner_is_the_least_and_the_three_usual_ones_take_part(scores):
    tuning = line()[1].tune(iter([3.0, *scores]).__next__)
    usual = [(trial.choice.weights, trial.choice.alpha) for trial in tuning.trials[:3]]
    assert usual == [("live", None), ("ema", None), ("bema", None)]
    assert tuning.score == min(t.score for t in tuning.trials if not math.isnan(t.score))
    assert all(abs(trial.alpha or 0) <= 2 for trial in tuning.trials)


def test_the_live_weights_win_when_averaging_does_not_help():
    model, bema = line()
    tuning = bema.tune(lambda: (model[0] - 1).square().sum().item())
    assert (tuning.best.weights, tuning.score) == ("live", 0)


def test_an_extra_average_can_win():
    extra = {"twice": BEMAConfig(update_freq=1, method="dema", decay=0.5), "late": BEMAConfig()}
    model, bema = line(extra=extra)
    target = read(model, bema, average="twice")[0]
    tuning = bema.tune(lambda: (model[0] - target).square().sum().item())
    assert (tuning.best.average, tuning.best.weights, tuning.score) == ("twice", "dema", 0)
    assert "late" not in {trial.choice.average for trial in tuning.trials}


def test_before_the_first_update_only_the_live_weights_are_tried():
    with pytest.warns(UserWarning, match="no update yet"):
        tuning = scripted([1.0])[2].tune(lambda: 1.0)
    assert [trial.choice.weights for trial in tuning.trials] == ["live"]


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, InputError, "returned None on every rank"),
        ({"loss": 1.0}, InputError, "one number, not a dict"),
        (torch.ones(2), InputError, "one number, not a Tensor"),
        (math.nan, NonFiniteError, "for every choice"),
    ],
)
def test_an_evaluation_without_a_number_is_named(result, error, message):
    model, bema = line()
    with pytest.raises(error, match=message):
        bema.tune(lambda: result)
    assert model[0].tolist() == [1, 1]
