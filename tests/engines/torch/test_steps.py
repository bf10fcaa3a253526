"""Which optimizer calls count as steps, and which parameters are averaged. One process."""

import gc

import pytest
import torch
from torch import nn

from scale_bema import BEMAConfig, attach
from scale_bema.errors import InputError, UnsupportedError, UsageError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close
from tests.engines.torch.jobs import Plain


def everything(job):
    return arrays(dict(job.module.named_parameters()))


def assert_follows(bema, job, trajectory):
    assert bema.step == len(trajectory) - 1
    with bema.swapped():
        assert_close(everything(job), oracle.average(trajectory, **SETTINGS))


def run(job, steps, step=None):
    trajectory = [everything(job)]
    for index in steps:
        (step or job.step)(index)
        trajectory.append(everything(job))
    return trajectory


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_scaler_skips_do_not_count(fused):
    job = Plain()
    optimizer = job.optimizer = torch.optim.AdamW(job.trained.values(), lr=1e-2, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    bema, trajectory = job.attach(CONFIG), [everything(job)]
    for index in range(8):
        overflow = index in (0, 2, 5)
        optimizer.zero_grad()
        scaler.scale(job.loss(index) * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            trajectory.append(everything(job))
    assert_follows(bema, job, trajectory)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_may_come_before_or_after(scheduler_first):
    job = Plain()
    bema = None if scheduler_first else job.attach(CONFIG)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    bema = bema or job.attach(CONFIG)
    assert_follows(bema, job, run(job, range(5), lambda i: (job.step(i), scheduler.step())))
    bema.detach()
    job.step(5)
    scheduler.step()
    assert scheduler.get_last_lr() == [1e-2 / 64]


def test_a_subclass_that_calls_its_parent_steps_once():
    class Logged(torch.optim.AdamW):
        def step(self):
            return super().step()

    job = Plain()  # builds an AdamW, which gives that class its hooks
    job.optimizer = Logged(job.trained.values(), lr=1e-2)
    bema = job.attach(CONFIG)
    assert_follows(bema, job, run(job, range(5)))


def test_a_closure_that_runs_many_times_is_one_step():
    job = Plain()
    job.optimizer = torch.optim.LBFGS(job.trained.values(), lr=0.1, max_iter=3)

    def closure():
        job.optimizer.zero_grad()
        (loss := job.loss(0)).backward()
        return loss

    bema = job.attach(CONFIG)
    assert_follows(bema, job, run(job, range(4), lambda _: job.optimizer.step(closure)))


def test_several_optimizers_make_one_step():
    job = Plain()
    parameters = list(job.trained.values())
    optimizers = [torch.optim.SGD(parameters[:2], lr=0.1), torch.optim.Adam(parameters[2:])]

    def step(index):
        job.model.zero_grad()
        job.loss(index).backward()
        for optimizer in optimizers:
            optimizer.step()

    bema = attach(job.model, CONFIG, optimizer=optimizers)
    assert_follows(bema, job, run(job, range(6), step))


@pytest.mark.parametrize("in_optimizer", [False, True])
def test_a_parameter_that_is_unfrozen_later_is_averaged(in_optimizer, tmp_path):
    job = Plain()
    if not in_optimizer:
        job.optimizer = torch.optim.AdamW(job.trained.values(), lr=1e-2)
    bema = job.attach(CONFIG)
    assert bema.state_bytes == 8 * job.local_elements()
    trajectory = run(job, range(4))
    job.module.frozen.requires_grad_()
    if not in_optimizer:
        job.optimizer.add_param_group({"params": job.module.frozen.parameters()})
    trajectory += run(job, range(4, 8))[1:]
    assert_follows(bema, job, trajectory)
    bema.export(tmp_path / "export")
    assert_close(
        arrays(suite.exported(tmp_path / "export")), oracle.average(trajectory, **SETTINGS)
    )


def test_a_new_layer_is_averaged_from_its_first_value():
    job = Plain()
    bema = job.attach(CONFIG)
    trajectory = run(job, range(3))
    gate, job.module.gate = job.module.gate, nn.Linear(7, 1)
    with pytest.raises(UsageError, match=r"gate\.weight was replaced"):
        job.step(3)
    job.module.gate = gate
    job.module.extra = nn.Parameter(torch.ones(3))
    job.optimizer.add_param_group({"params": [job.module.extra], "weight_decay": 5})
    trajectory = [{**step, "extra": [1, 1, 1]} for step in trajectory]

    def step(index):
        job.optimizer.zero_grad()
        (job.loss(index) + job.module.extra.sum()).backward()
        job.optimizer.step()

    assert_follows(bema, job, trajectory + run(job, range(3, 7), step)[1:])


def test_a_swap_that_would_miss_a_replaced_parameter_is_refused():
    job = Plain()
    bema = job.attach(CONFIG)
    run(job, range(3))
    job.module.gate = nn.Linear(7, 1)
    with pytest.raises(UsageError, match=r"gate\.weight was replaced"), bema.swapped():
        job.evaluate()


def test_a_hook_that_is_gone_does_not_block_the_next():
    job = Plain()
    job.attach(CONFIG)
    with pytest.raises(UsageError, match="already attached"):
        job.attach(CONFIG)
    job.optimizer = torch.optim.SGD(job.trained.values(), lr=0.1)
    gc.collect()
    bema = job.attach(CONFIG)
    assert_follows(bema, job, run(job, range(3)))


class Halved(nn.Linear):
    def state_dict(self, *args, **kwargs):
        return {key: value / 2 for key, value in super().state_dict(*args, **kwargs).items()}


def sparse():
    return nn.ParameterList([torch.eye(2).to_sparse()])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LazyLinear(2), "weight belongs to a lazy module"),
        (lambda: nn.Linear(2, 2, device="meta"), "on device meta"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "complex64"),
        (lambda: Halved(2, 2), "weight is trained, but the model's `state_dict`"),
        (sparse, "sparse_coo"),
    ],
)
def test_unmappable_models_are_refused(build, message):
    model = build()
    with pytest.raises(UnsupportedError, match=message):
        attach(model, optimizer=torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adam"}, "takes a torch optimizer, not a str"),
        ({"optimizer": []}, "empty list"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "holds none of"),
        ({"shard": True}, "no option 'shard'"),
        ({"offload": "gpu"}, "not 'gpu'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    job = Plain()
    with pytest.raises(InputError, match=message):
        attach(job.model, BEMAConfig(), **{"optimizer": job.optimizer, **arguments})
    assert job.attach(CONFIG).step == 0
