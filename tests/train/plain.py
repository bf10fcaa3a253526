"""A plain PyTorch loop, and a kill, for the tests of single settings."""

import os
import signal

import pytest
import torch

from scale_bema.data import Order
from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train import runs
from tests.train.test_training import examples, mean_loss


def train(model, inputs, rates, batch):
    """Trains `model` in place. Returns the losses, and the trained weights from step 0 on."""
    rows = examples(inputs, "train")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), eps=1e-4, weight_decay=0)
    losses, trajectory = [], [{name: p.detach().clone() for name, p in trained.items()}]
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        loss = mean_loss(model, [rows[i] for i in Order(len(rows), 0).take(batch * step, batch)])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        trajectory.append({name: p.detach().clone() for name, p in trained.items()})
    return losses, trajectory


def launch_and_die_in(step, argv):
    from scale_bema.train import loop

    step_seed = loop.step_seed

    def dying(seed, now):
        if now == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return step_seed(seed, now)

    loop.step_seed = dying
    return runs.launch(argv)


def kill_in(step, argv):
    """Launch on two ranks, which are killed during `step`, after a checkpoint of the one before."""
    with pytest.raises(RankFailed):
        on_ranks(
            2, launch_and_die_in, step, [*argv, "--save_every", step - 1, "--async_save=false"]
        )
    assert runs.saved_steps(argv[argv.index("--output_dir") + 1]) == [f"step-{step - 1:08d}"]
