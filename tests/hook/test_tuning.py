"""The joint fit of the mix."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

from scale_bema import BEMAConfig
from scale_bema.errors import InputError, NonFiniteError
from tests import oracle
from tests.averaging.scripted import read, scripted
from tests.contract.suite import assert_close
from tests.hook.loops import Loop

WALK = np.random.default_rng(0).normal(size=(41, 30)).cumsum(0).astype(np.float32) / 10
PAST = [{"w": row} for row in WALK]
SETTINGS = {"update_freq": 8}


def walked(steps=39, **options):
    model, optimizer, bema = scripted(WALK[0], **SETTINGS, **options)
    for row in WALK[1 : steps + 1]:
        optimizer.step([row])
    return model, optimizer, bema


def mix(live=0.0, wide=0.0, initial=0.0):
    weights = {"power": 1 - live - wide - initial, "live": live, "wide": wide, "initial": initial}
    return torch.from_numpy(oracle.mix(PAST[:40], weights, **SETTINGS)["w"])


def distance(model, target):
    return (model[0].detach() - target).square().sum().item()


@pytest.mark.slow
@given(
    live=st.floats(-0.5, 0.9),
    wide=st.floats(-0.3, 0.7),
    initial=st.floats(-0.1, 0.15),
    maximize=st.booleans(),
)
def test_it_finds_the_lowest_point_of_a_bowl_in_sixteen_passes(live, wide, initial, maximize):
    model, _, bema = walked()
    target, sign = mix(live, wide, initial), -1 if maximize else 1
    tuning = bema.tune(lambda: sign * math.expm1(distance(model, target) / 20), maximize=maximize)
    assert len(tuning.trials) <= 16
    assert distance(read(model, bema), target) < 0.01
    assert model[0].tolist() == WALK[39].tolist()


def test_every_read_gives_the_fit_until_the_next_step(tmp_path):
    model, optimizer, bema = walked()
    best = bema.tune(lambda: distance(model, mix(0.3, 0.3, 0.02))).best
    expected = oracle.mix(PAST[:40], dict(best.mix), **SETTINGS)["w"]
    bema.export(tmp_path / "export")
    assert json.loads((tmp_path / "export/scale_bema.json").read_text())["mix"] == dict(best.mix)
    reference, _, resumed = scripted(WALK[39], **SETTINGS)
    bema.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    after_load = read(reference, resumed)[0]
    resumed.detach()
    bema.copy_to(reference)
    streamed = dict(bema.named_tensors())["0"]
    for got in (read(model, bema)[0], read(model, bema, best)[0], after_load, *reference, streamed):
        np.testing.assert_allclose(got.detach(), expected, atol=1e-6)
    np.testing.assert_allclose(read(model, bema, "power")[0], mix(), atol=1e-6)
    optimizer.step([WALK[40]])
    np.testing.assert_allclose(read(model, bema)[0], oracle.power(PAST, 17)["w"], atol=1e-6)


@pytest.mark.slow
@given(scores=st.lists(st.floats(-1e6, 1e6) | st.just(math.nan), min_size=15, max_size=15))
def test_whatever_the_scores_the_least_wins_and_the_named_weights_take_part(scores):
    tuning = walked()[2].tune(iter([3.0, *scores]).__next__)
    assert [trial.choice.weights for trial in tuning.trials[:3]] == ["live", "power", "standard"]
    assert tuning.score == min(t.score for t in tuning.trials if not math.isnan(t.score))


@pytest.mark.parametrize("seed", range(5))
def test_an_accuracy_that_moves_in_steps_still_leads_most_of_the_way(seed):
    model, _, bema = walked()
    target = mix(-0.4, 0.25, -0.05)
    inputs = torch.randn(200, 30, generator=torch.Generator().manual_seed(seed)).double()

    def accuracy():
        return ((inputs @ (model[0].detach() - target)).abs() < 0.3).double().mean()

    tuning = bema.tune(accuracy, maximize=True)
    named = max(trial.score for trial in tuning.trials[:3])
    assert len(tuning.trials) <= 16
    assert tuning.score > (named + 1) / 2


def test_the_live_weights_come_back_once_and_all_else_after_each_candidate():
    model, _, bema = walked()
    live, seen = model[0].detach().clone(), []
    model.register_buffer("passes", torch.zeros(()))

    def evaluate():
        seen.append((model.passes.item(), torch.rand(()).item(), model.training))
        model.eval().passes += 1
        return distance(model, mix(0.2))

    with torch.profiler.profile() as profile:
        found = bema.tune(evaluate)
    names = [event.name for event in profile.events()]
    assert (names.count("bema.read"), names.count("bema.restore")) == (len(found.trials), 1)
    assert len(set(seen)) == 1 and torch.equal(model[0], live)


def test_what_an_evaluation_writes_to_any_candidate_is_undone():
    model, _, bema = walked()
    live, wanted = model[0].detach().clone(), bema.tune(lambda: distance(model, mix(0.2)))

    def evaluate():
        score = distance(model, mix(0.2))
        model[0].data += 1
        return score

    with pytest.warns(UserWarning, match="is undone now"):
        assert bema.tune(evaluate) == wanted
    assert torch.equal(model[0], live)


def test_the_live_weights_win_a_tie():
    model, _, bema = walked()
    assert bema.tune(lambda: 0.5).best.weights == "live"
    assert read(model, bema)[0].tolist() == WALK[39].tolist()


def test_a_power_average_alone_is_blended_with_the_live_weights():
    model, _, bema = walked(method="power")
    tuning = bema.tune(lambda: distance(model, mix(live=0.55)))
    assert dict(tuning.best.mix) == pytest.approx({"power": 0.45, "live": 0.55}, abs=0.01)


def test_standard_bema_alone_has_its_correction_fitted():
    model, _, bema = walked(method="bema")
    target = torch.from_numpy(oracle.average(PAST[:40], alpha=0.6, **SETTINGS)["w"])
    tuning = bema.tune(lambda: distance(model, target))
    assert tuning.score < 1e-3 * min(trial.score for trial in tuning.trials[:2])


def test_an_extra_average_adds_a_direction_once_it_has_been_updated():
    extra = {"all": BEMAConfig(gamma=0), "late": BEMAConfig()}
    model, _, bema = walked(extra=extra)
    target = (mix() + torch.from_numpy(oracle.power(PAST[:40], 0)["w"]) * 3) / 4
    tuning = bema.tune(lambda: distance(model, target))
    assert tuning.score < 0.1 * min(trial.score for trial in tuning.trials[:4])
    tried = {name for trial in tuning.trials for name, _ in trial.choice.mix}
    assert tried == {"power", "wide", "all.power", "live", "initial"}
    assert bema.state_bytes == 20 * 30


def test_an_adapter_gets_a_wider_power_average_within_the_same_passes():
    torch.manual_seed(0)
    model = get_peft_model(nn.Sequential(nn.Linear(4, 1)), LoraConfig(r=2, target_modules=["0"]))
    loop = Loop(model=model).attach(BEMAConfig(**SETTINGS)).train(30)
    target = oracle.mix(loop.trajectory, {"power": 0.5, "gamma=3.power": 0.5}, **SETTINGS)
    tuning = loop.bema.tune(
        lambda: sum(np.square(w - target[k]).sum() for k, w in loop.weights().items())
    )
    assert len(tuning.trials) <= 16 and "gamma=3.power" in dict(tuning.best.mix)
    with loop.bema.swapped():
        assert_close(loop.weights(), oracle.mix(loop.trajectory, dict(tuning.best.mix), **SETTINGS))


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
    model, _, bema = walked()
    with pytest.raises(error, match=message):
        bema.tune(lambda: result)
    assert model[0].tolist() == WALK[39].tolist()
