"""What people do around `fit`."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, StochasticWeightAveraging

from scale_bema import InputError, UsageError
from scale_bema.integrations.lightning import BEMACallback
from tests.integrations.lightning.runs import (
    Module,
    assert_close,
    assert_shipped,
    exported,
    fit,
    held_out,
    loader,
    trainer_in,
    verdict,
    weights,
)
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


class Scored(Module):
    def validation_step(self, batch):
        self.log("score", -self.loss(batch))


def test_the_direction_of_a_score_is_never_guessed(tmp_path):
    with pytest.raises(InputError, match='mode="max"'):
        fit(tmp_path, Scored(), BEMACallback(2, monitor="score"))
    fit(tmp_path, Scored(), BEMACallback(2, monitor="score"), EarlyStopping("score", mode="max"))
    found = verdict(tmp_path)
    best, _ = max(found["trials"], key=lambda trial: trial[1])
    assert found["maximize"]
    assert (found["rejected"] or found["weights"]) == best


@pytest.mark.parametrize("other", [EMAWeightAveraging(), StochasticWeightAveraging(0.1)])
def test_another_averaging_callback_is_refused(tmp_path, other):
    with pytest.raises(UsageError, match=type(other).__name__):
        fit(tmp_path, Module(), BEMACallback(), other)


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_tested_even_if_they_are_the_live_ones(tmp_path, assign):
    module = Module()
    trainer = fit(tmp_path, module, BEMACallback(2, tune=False))
    module.load_state_dict({k: t.clone() for k, t in module.state_dict().items()}, assign=assign)
    trainer.test(module, held_out(), verbose=False)
    assert_close(module.validated[12], weights(module), 0)


def test_a_new_head_starts_a_new_average(tmp_path):
    module, callback = Module(), BEMACallback(2, tune=False)
    trainer = fit(tmp_path, module, callback)
    module.net[2] = torch.nn.Linear(5, 1)
    trainer.fit_loop.max_epochs = 3
    with pytest.warns(UserWarning, match="another run") as caught:
        trainer.fit(module, loader(24), held_out())
    assert sum("scale_bema" in warning.filename for warning in caught) == 1
    assert callback.bema.progress.origin == 12


def use_one_rank(folder):
    if torch.distributed.get_rank() == 1:  # not the one that torch calls first
        module, tested = Module(), Module(seed=1)
        fit(folder, module, BEMACallback(2)).save_checkpoint(folder / "last.ckpt")
        trainer_in(folder, BEMACallback(2)).test(tested, held_out(), folder / "last.ckpt")
        assert_shipped(folder, module.trajectory)
        assert_close([*tested.validated.values()][-1], exported(folder / "bema"))
    torch.distributed.barrier()


def test_a_trainer_of_one_device_leaves_the_other_ranks_alone(tmp_path):
    run_ranks(2, use_one_rank, tmp_path, preload="tests.integrations.lightning.preload")
