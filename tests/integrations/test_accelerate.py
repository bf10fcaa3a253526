"""The average in `save_state` and `load_state` of the real Accelerator."""

import os
import warnings

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DeepSpeedPlugin, ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

from scale_bema import BEMAConfig, attach
from scale_bema.errors import CheckpointError, InputError, UsageError
from scale_bema.integrations.accelerate import register
from scale_bema.parallel import ranks
from tests import oracle
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

PRELOAD = "tests.integrations.transformers.preload"


class Run:
    def __init__(self, setup, seed, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        self.accelerator = accelerator = Accelerator(cpu=True, **settings)
        state = accelerator.state
        # Accelerate takes up either plugin only on a GPU. From here on, a CPU will do.
        if setup == "fsdp2":
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
            )
        elif setup == "deepspeed":
            config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
            state.distributed_type = PartialState().distributed_type = DistributedType.DEEPSPEED
            state.deepspeed_plugins = DeepSpeedPlugin(config | {"gradient_accumulation_steps": 1})
            state.deepspeed_plugins.select(_from_accelerator_state=True)
            accelerator.deepspeed_engine_wrapped = None
        self.model, self.optimizer = accelerator.prepare(
            model, torch.optim.Adam(model.parameters(), lr=0.1)
        )
        options = {"shard_state": True} if setup == "ddp-split" else {}
        self.bema = attach(
            self.model, BEMAConfig(2, method="bema"), optimizer=self.optimizer, **options
        )

    def weights(self):
        return {
            name.removeprefix("module."): (
                (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone().numpy()
            )
            for name, p in self.model.named_parameters()
        }

    def train(self, steps):
        """The weights before the first step and after each."""
        trajectory = [self.weights()]
        for step in steps:
            seed = 100 * step + self.accelerator.process_index
            batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))
            self.accelerator.backward((self.model(batch) - batch[:, :3].sin()).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
            trajectory.append(self.weights())
        return trajectory

    def assert_average(self, folder, trajectory):
        self.bema.export(folder)
        self.accelerator.wait_for_everyone()
        got = load_file(folder / "model.safetensors")
        for name, expected in oracle.average(trajectory, update_freq=2).items():
            np.testing.assert_allclose(got[name], expected, 0, 2e-6)


def as_object(accelerator, bema):
    accelerator.register_for_checkpointing(bema)


def resume(folder, setup, connect):
    """From the newest of three numbered checkpoints, of which Accelerate keeps two."""

    def start(seed):
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
        run = Run(setup, seed, project_config=project)
        connect(run.accelerator, run.bema)
        return run

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="scale_bema")
        warnings.filterwarnings("error", ".*BEMA")
        first = start(0)
        trajectory = first.train([])
        for steps in ([0], [1, 2], [3, 4]):
            trajectory += first.train(steps)[1:]
            first.accelerator.save_state()
            first.accelerator.wait_for_everyone()
        trajectory += first.train(range(5, 9))[1:]
        second = start(1)
        second.accelerator.load_state()
        second.train(range(5, 9))
        second.assert_average(folder / "bema", trajectory)
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def resume_each(root, cases):
    return [resume(root / str(index), *case) for index, case in enumerate(cases)]


def test_one_rank(tmp_path):
    cases = [("plain", as_object), ("plain", register)]
    [kept] = run_ranks(1, resume_each, tmp_path, cases, preload=PRELOAD)
    assert kept == [["checkpoint_1", "checkpoint_2"]] * 2


def save_on_the_main_process(folder):
    first = Run("ddp", 0)
    register(first.accelerator, first.bema)
    trajectory = first.train(range(3))
    with first.bema.swapped(), pytest.raises(UsageError, match="save_state"):
        first.accelerator.save_state(folder)
    if first.accelerator.is_main_process:
        first.accelerator.save_state(folder)
    first.accelerator.wait_for_everyone()
    second = Run("ddp", 1)
    register(second.accelerator, second.bema)
    second.accelerator.load_state(folder)
    second.assert_average(folder / "bema", trajectory + second.train(range(3, 6))[1:])


def test_the_main_process_may_save_alone(tmp_path):
    run_ranks(2, save_on_the_main_process, tmp_path, preload=PRELOAD)


def test_two_ranks(tmp_path):
    setups = ("ddp", "ddp-split", "fsdp2", "deepspeed")
    cases = [(setup, connect) for connect in (register, as_object) for setup in setups]
    for kept in run_ranks(2, resume_each, tmp_path, cases, preload=PRELOAD):
        assert kept == [["checkpoint_1", "checkpoint_2"]] * 8
    assert not [*(tmp_path / "3").rglob("bema_state")]  # DeepSpeed's is not written twice


def on_two_hosts(root):
    """Each rank is the first of its host, and has a disk of its own."""

    def start(seed):
        run = Run("ddp-split", seed, project_config=ProjectConfiguration(save_on_each_node=True))
        PartialState().local_process_index = 0
        as_object(run.accelerator, run.bema)
        return run

    first, disk = start(0), root / os.environ["RANK"]
    trajectory = first.train(range(3))
    first.accelerator.save_state(disk)
    second = start(1)
    second.accelerator.load_state(disk)
    second.assert_average(root / "bema", trajectory + second.train(range(3, 6))[1:])
    saved = torch.load(disk / "custom_checkpoint_0.pkl")["tensors"]["ema"]
    return {name: tensor.tolist() for name, tensor in saved.items()}


def test_every_host_that_saves_gets_the_whole_state(tmp_path):
    first, second = run_ranks(2, on_two_hosts, tmp_path, preload=PRELOAD)
    assert first == second and len(first) == 4


def save_a_part_alone(folder, connect):
    run = Run("ddp-split", 0)
    connect(run.accelerator, run.bema)
    run.train(range(3))
    ranks.StoreBarrier.timeout = 0.2
    if run.accelerator.is_main_process:
        with pytest.raises(UsageError, match="on every rank"):
            run.accelerator.save_state(folder)
    run.accelerator.wait_for_everyone()


@pytest.mark.parametrize("connect", [register, as_object])
def test_the_main_process_cannot_save_a_sharded_state_alone(connect, tmp_path):
    run_ranks(2, save_a_part_alone, tmp_path, connect, preload=PRELOAD)


def without_state(root):
    run = Run("ddp-split", 0)
    run.train(range(3))
    run.accelerator.save_state(root / "early")
    register(run.accelerator, run.bema)
    run.train(range(3, 6))
    with pytest.warns(UserWarning, match="starts again at step 6") as caught:
        run.accelerator.load_state(root / "early")
        trajectory = run.train(range(3, 7))
    assert sum("average" in str(warning.message) for warning in caught) == 1

    resumed = Run("ddp-split", 1)
    register(resumed.accelerator, resumed.bema)
    resumed.accelerator.load_state(root / "early")
    with pytest.raises(CheckpointError, match="optimizer was restored"):
        resumed.bema.export(root / "bema")
    run.bema.export(root / "bema")
    return trajectory


def test_a_checkpoint_without_state_restarts_a_running_average_and_stops_a_resume(tmp_path):
    trajectory, _ = run_ranks(2, without_state, tmp_path, preload=PRELOAD)
    got = load_file(tmp_path / "bema" / "model.safetensors")
    expected = oracle.average(trajectory[:1] * 6 + trajectory, update_freq=2, update_after=6)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], 0, 2e-6)


def two_hooks(root):
    run, other = Run("plain", 0), Run("plain", 1)
    register(run.accelerator, run.bema)
    registration = register(run.accelerator, other.bema)
    run.train(range(2))
    other.train(range(3))
    run.accelerator.save_state(root / "both")
    run.train([2])
    other.train([3])
    run.accelerator.load_state(root / "both")
    registration.close()
    run.accelerator.save_state(root / "one")
    with pytest.raises(InputError, match="not a BEMA and a Accelerator"):
        register(run.bema, run.accelerator)
    return run.bema.step, other.bema.step


def test_two_hooks_keep_their_own_states(tmp_path):
    assert run_ranks(1, two_hooks, tmp_path, preload=PRELOAD) == [(2, 3)]
    assert [path.name for path in (tmp_path / "one").glob("bema*")] == ["bema_state"]
