"""Megatron-FSDP, in a loop of one's own and under `pretrain_gpt`."""

import shutil
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from scale_bema import BEMAConfig
from scale_bema.cli.main import main
from scale_bema.errors import UnsupportedError, UsageError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.engines.megatron.jobs import MegatronJob, Setup
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import fsdp_on_cpu, runs

pytestmark = [
    runs.needs_entry,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --megatron-fsdp-main-grads-dtype fp32"
EVERY_STEP = BEMAConfig(method="power", gamma=1)
TRAINING = "--bf16 --use-distributed-optimizer"


@dataclass(frozen=True)
class Sharded(Setup):
    strategy: str = "optim_grads_params"
    distributed: bool = True
    dtype: torch.dtype = torch.bfloat16

    def __call__(self):
        return FSDPJob(self)


class FSDPJob(MegatronJob):
    def _data_parallel(self, config, module):
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        config.use_megatron_fsdp = True
        config.gradient_reduce_div_fusion = False  # an operation that only NCCL has
        config.megatron_fsdp_main_grads_dtype = torch.float32
        config.data_parallel_sharding_strategy = self.setup.strategy
        return FullyShardedDataParallel(self.config, config, module)

    def masters(self):
        self.chunks[0].state_dict()  # which gives the model the DTensors that the optimizer steps
        return self._whole(self._master)

    def _master(self, parameter):
        parts = [parameter.to_local().detach().flatten()]
        if self.setup.strategy != "no_shard":
            own, group = parts[0].clone(), self._replicas(parameter)
            parts = [None] * group.size()
            dist.all_gather_object(parts, own, group)
        return torch.cat(parts).view(parameter.orig_param.shape)

    def working(self):
        """What each layer holds as it computes."""
        seen = {}

        def look(layer, inputs, outputs):
            seen.update({p: p.detach().float().clone() for p in layer.parameters(recurse=False)})

        hooks = [layer.register_forward_hook(look) for layer in self.models[0].modules()]
        self.evaluate()
        for hook in hooks:
            hook.remove()
        return self._whole(lambda p: seen[getattr(p, "orig_param", p)])

    def local_elements(self):
        groups = self.optimizer.param_groups
        return sum(p.to_local().numel() for group in groups for p in group["params"])


def _shows_and_exports_the_average(build, folder):
    job = build()
    bema = job.attach(suite.CONFIG)
    expected = oracle.average(suite.train(job, range(4)), "bema", **suite.SETTINGS)
    with bema.swapped():
        assert_close(arrays(job.working()), expected, job.dtype)
    bema.export(folder / "bema")
    assert_close(arrays(exported(folder / "bema")), expected, job.dtype)


def _swaps_between_backward_and_step(build, folder):
    plain, job = build(), build()
    bema = job.attach(EVERY_STEP)
    for index, weights in enumerate(["bema", "bema", "live"]):
        plain.step(index)
        job.backward(index)
        with bema.swapped(weights):
            job.evaluate()
        job.optimizer.step()
    assert job.evaluate() == plain.evaluate()
    assert_same(arrays(job.masters()), arrays(plain.masters()))
    with bema.swapped(), pytest.raises(UsageError, match="state_dict_for_save_checkpoint"):
        job.chunks[0].state_dict_for_save_checkpoint()


def _exports_like_plain_data_parallelism(build, folder):
    for name, job in {"fsdp": build(), "plain": MegatronJob(build)}.items():
        job.attach(suite.AUTO, hf_config="auto").export(folder / name)
    dist.barrier()
    assert "model.embed_tokens.weight" in exported(folder / "fsdp")
    assert_same(*(arrays(exported(folder / name)) for name in ("fsdp", "plain")))


def _refuses(build, folder):
    job = build()
    for config, name, value, flag in [
        (job.chunks[0].ddp_config, "megatron_fsdp_version", 2, "--megatron-fsdp-version"),
        (job.chunks[0].ddp_config, "fp8_param_gather", True, "--fp8-param-gather"),
        (job.chunks[0].ddp_config, "num_distributed_optimizer_instances", 2, "--num-distributed"),
        (job.config, "context_parallel_size", 2, "--context-parallel-size"),
        (job.optimizer.config, "use_precision_aware_optimizer", True, "--use-precision-aware"),
    ]:
        with patch.object(config, name, value), pytest.raises(UnsupportedError, match=flag):
            job.attach(suite.AUTO)
    with pytest.raises(UnsupportedError, match=r"frozen parameters, such as .*linear_fc2"):
        Sharded(frozen="linear_fc2")().attach(suite.AUTO)


def _run(checks, setups, folder):
    fsdp_on_cpu.prepare()
    for index, setup in enumerate(setups):
        for check in checks:
            check(setup, folder / str(index))


def test_sharded_parameters(tmp_path):
    checks = [suite.leaves_training_bit_identical, suite.adds_no_collective, _refuses]
    launch(2, _run, [*checks, _swaps_between_backward_and_step], [Sharded()], tmp_path)


def test_the_other_strategies(tmp_path):
    setups = [
        Sharded(strategy="optim_grads", overlap=True),
        Sharded(strategy="optim", dtype=torch.float32),
        Sharded(strategy="no_shard"),
    ]
    launch(
        2,
        _run,
        [_shows_and_exports_the_average, _swaps_between_backward_and_step],
        setups,
        tmp_path,
    )


@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2, "experts": 4}], ids=["tensor", "expert"])
def test_model_parallelism(tmp_path, layout):
    checks = [
        _shows_and_exports_the_average,
        _exports_like_plain_data_parallelism,
        suite.save_state,
    ]
    launch(4, _run, checks, [Sharded(**layout)], tmp_path)
    launch(1, suite.load_state, Setup(experts=layout.get("experts")), tmp_path / "0")


def _entry(folder, flags):
    fsdp_on_cpu.prepare()
    runs.entry(folder, f"{TRAINING} {flags}")


def _sorted(tensors):
    return {"all": np.sort(np.concatenate([values.ravel() for values in tensors.values()]))}


def test_pretrain_gpt(tmp_path, data, capfd):
    def pretrain(name, flags):
        launch(2, _entry, tmp_path / name, f"{data} {flags}")
        return capfd.readouterr().out

    run, resumed = tmp_path / "run", tmp_path / "resumed"
    without = pretrain("without", f"{FSDP} --save-interval 100")
    log = pretrain("run", f"{FSDP} {runs.BEMA}")
    assert runs.megatrons_numbers(log) == runs.megatrons_numbers(without)
    assert_same(runs.weights(run), runs.weights(tmp_path / "without"))

    # The export has the oracle's numbers, under other names and shapes than FSDP's checkpoints.
    shipped = arrays(exported(run / "bema"))
    assert_close(_sorted(shipped), _sorted(runs.expected(run)), torch.bfloat16)
    assert "the run writes no" in log
    assert not (run / "megatron").exists()

    offline = tmp_path / "offline"
    assert not main(["export", str(run), "--output_dir", str(offline), "--allow_pickle"])
    assert_same(arrays(exported(offline)), shipped)

    shutil.copytree(run / "iter_0000005", resumed / "iter_0000005")
    (resumed / "latest_checkpointed_iteration.txt").write_text("5")
    pretrain("resumed", f"{FSDP} {runs.BEMA} --save-interval 100")
    assert_same(runs.weights(resumed), runs.weights(run))
    assert_same(arrays(exported(resumed / "bema")), shipped)
