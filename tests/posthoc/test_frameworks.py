"""The sharded checkpoints of Transformers' Trainer, Accelerate and Lightning, on two ranks."""

import pytest
import torch

from tests.posthoc.folders import assert_exports, record, weights
from tests.posthoc.sharded import PICKLE, assert_bema, averaged, loaded
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

TRANSFORMERS = "tests.integrations.transformers.preload"
LIGHTNING = "tests.integrations.lightning.preload"


def train_with_trainer(root, engine):
    from scale_bema.data.embedded import embedded_tokenizer
    from tests.integrations.transformers.distributed import settings_for
    from tests.integrations.transformers.trainers import Recorder, callback, tiny_model, trainer

    settings = settings_for(engine)
    if engine == "fsdp":
        settings["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
    else:
        settings["deepspeed"]["zero_optimization"].pop("stage3_gather_16bit_weights_on_model_save")
    recorder, model, hook = Recorder(), tiny_model(), callback(tune=False)
    model.save_pretrained(root / "initial")
    own = trainer(
        root / "run", [recorder, hook], model, save_strategy="steps", save_steps=2, **settings
    )
    own.processing_class = embedded_tokenizer()
    own.train()
    return recorder.trajectory


def read_trainer_run(root):
    assert_exports(root / "run", root / "run/bema", PICKLE)
    shards = sorted([*root.glob("run/*/global_step*"), *root.glob("run/*/pytorch_model_fsdp_0")])
    averaged(shards[::-1], root / "list", PICKLE, f"--initial={root / 'initial'}")
    _, said = averaged(root / "run", root / "out", PICKLE, f"--initial={root / 'initial'}")
    return said, loaded(root / "out").generation_config.temperature


@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_a_trainer_that_gathered_no_weights(engine, tmp_path):
    trajectory = run_ranks(2, train_with_trainer, tmp_path, engine, preload=TRANSFORMERS)[0]
    assert not any(tmp_path.glob("run/checkpoint-*/*.safetensors"))
    said, temperature = run_ranks(1, read_trainer_run, tmp_path, preload=TRANSFORMERS)[0]
    assert "Reading the" in said and temperature == 0.3
    assert_bema(weights(tmp_path / "out"), trajectory)
    assert_bema(weights(tmp_path / "list"), trajectory)


def train_with_accelerate(root):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import ProjectConfiguration

    from scale_bema import attach
    from scale_bema.integrations.accelerate import register
    from tests.engines.torch.jobs import whole
    from tests.integrations.transformers.distributed import allow_fsdp_on_cpu
    from tests.integrations.transformers.trainers import rows, tiny_model

    allow_fsdp_on_cpu()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    project = ProjectConfiguration(str(root), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, project_config=project)
    model = tiny_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    register(accelerator, bema := attach(model, optimizer=optimizer))
    trajectory = []
    for step, row in enumerate(rows(7, seed=0)):
        if step:
            accelerator.backward(model(**{key: value[None] for key, value in row.items()}).loss)
            optimizer.step()
            optimizer.zero_grad()
        trajectory.append({key: whole(p).detach().clone() for key, p in model.named_parameters()})
        if step and step % 2 == 0:
            accelerator.save_state()
            bema.export(root / f"exports/{step}")
    return trajectory


def test_accelerate_numbers_its_saves_and_not_its_steps(tmp_path):
    trajectory = run_ranks(2, train_with_accelerate, tmp_path, preload=TRANSFORMERS)[0]
    assert (tmp_path / "checkpoints/checkpoint_0/pytorch_model_fsdp_0").is_dir()
    assert_exports(tmp_path, tmp_path / "exports/4", PICKLE, "--step=4")
    result, _ = averaged(tmp_path, tmp_path / "out", PICKLE, "--update_after=2")
    assert_bema(result, trajectory, update_after=2)


def train_with_lightning(root):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.integrations.lightning.runs import fit
    from tests.integrations.lightning.test_distributed import build

    trajectories = {}
    for setup in ("fsdp2", "zero3"):
        module, hook, settings = build(setup, 0)
        folder = root / setup / "lightning_logs/version_0/checkpoints"
        name = None if setup == "fsdp2" else "after-{step}-updates"
        saver = ModelCheckpoint(folder, name, save_last=True, save_top_k=-1, every_n_train_steps=2)
        fit(
            folder.parent,
            module,
            saver,
            hook,
            **settings | {"max_epochs": 1, "limit_val_batches": 0},
        )
        trajectories[setup] = module.trajectory
    return trajectories


def read_lightning_runs(root):
    for setup in ("fsdp2", "zero3"):
        _, said = averaged(root / setup, root / f"{setup}-out", PICKLE, "--update_after=2")
        assert "last.ckpt, which has the step of" in said
        assert_exports(root / setup, root / setup / "lightning_logs/version_0/bema", PICKLE)


def test_lightning(tmp_path):
    trajectories = run_ranks(2, train_with_lightning, tmp_path, preload=LIGHTNING)[0]
    run_ranks(1, read_lightning_runs, tmp_path, preload=LIGHTNING)
    for setup, trajectory in trajectories.items():
        assert_bema(weights(tmp_path / f"{setup}-out"), trajectory, update_after=2)
        assert record(tmp_path / f"{setup}-out")["checkpoints"] == [4, 6]
