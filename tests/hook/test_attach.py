"""The arguments of `attach` that the callbacks pass, and what `update_freq="auto"` means."""

import pytest
import torch
from torch import nn

from scale_bema import BEMAConfig, CheckpointError, InputError, attach
from scale_bema.engines.dispatch import adapter_for
from scale_bema.hook.bema import with_auto_update_freq
from tests.hook.loops import POWER, Loop


@pytest.mark.parametrize(
    ("update_after", "step", "saved", "expected"),
    [
        (0, 0, None, "update_freq=79, chosen for 1000 steps"),
        (600, 100, None, "update_freq=50, chosen for 400 steps"),
        (100, 600, None, "update_freq=50, chosen for 400 steps"),
        (0, 2000, None, "update_freq=1, chosen for 0 steps"),
        (0, 600, 7, "update_freq=7, as before"),
    ],
)
def test_auto_counts_the_steps_that_are_left_to_average(
    update_after, step, saved, expected, capsys
):
    config = BEMAConfig(update_after=update_after)
    suited = with_auto_update_freq(config, step=step, last_step=1000, saved=saved)
    assert capsys.readouterr().out == f"BEMA: {expected}.\n"
    assert expected.startswith(f"update_freq={suited.update_freq},")


def test_auto_is_not_announced_for_a_method_that_ignores_it(capsys):
    with_auto_update_freq(POWER, step=0, last_step=1000, saved=None)
    assert not capsys.readouterr().out


def test_a_caller_that_gives_the_step_is_not_asked_for_a_state():
    before = Loop().train(5)
    loop = Loop()
    loop.optimizer.load_state_dict(before.optimizer.state_dict())
    with pytest.raises(CheckpointError, match="optimizer was restored"):
        loop.attach().train(1)
    loop.bema.detach()
    bema = attach(loop.model, POWER, optimizer=loop.optimizer, step=5)
    loop.train(1)
    assert (bema.step, bema.progress.origin) == (6, 5)


@pytest.mark.parametrize("device", ["meta", "nowhere"])
def test_a_bad_device_is_refused_and_leaves_the_model_free(device):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(InputError, match=device):
        attach(model, optimizer=optimizer, device=device)
    assert attach(model, optimizer=optimizer, device="cpu").state_bytes == 2 * 12


@pytest.mark.parametrize("step", [-3, 2.5, "3"])
def test_a_step_that_is_no_count_is_refused(step):
    loop = Loop()
    with pytest.raises(InputError, match="step counts optimizer steps"):
        attach(loop.model, optimizer=loop.optimizer, step=step)


def test_an_adapter_takes_no_options_of_its_engine():
    loop = Loop()
    adapter = adapter_for(loop.model, loop.optimizer)
    with pytest.raises(InputError, match="already has its optimizer"):
        attach(adapter, shard_state=True)
    bema = attach(adapter)
    loop.train(2)
    assert bema.step == 2
