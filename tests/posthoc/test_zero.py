"""Checkpoints that DeepSpeed wrote on real ranks. They are read in a process that has DeepSpeed."""

import shutil
from unittest.mock import patch

import pytest
import torch

from tests.engines.deepspeed.launch import on_ranks
from tests.posthoc import folders
from tests.posthoc.folders import (
    as_the_last_release_saved,
    assert_exports,
    export,
    refusal,
    weights,
)
from tests.posthoc.sharded import PICKLE, assert_bema, averaged, loaded

pytestmark = pytest.mark.slow

SETUPS = {
    "stage1": (1, "bf16", {}),
    "stage1-fp32-gradients": (1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2": (2, "fp16", {}),
    "stage2-round-robin": (2, "bf16", {"zero": {"round_robin_gradients": True}}),
    "stage3": (3, "bf16", {}),
    "stage3-sub-groups": (3, "fp32", {"zero": {"sub_group_size": 7}}),
    "stage0": (0, "fp32", {}),
}
TAGS = {0: "start", 2: "zebra", 4: "run-7", 6: "best"}


def train(root, first, last):
    """Returns the masters after each step. A later call stands for a resume at another size."""
    from tests.engines.deepspeed import jobs

    runs = {name: jobs.EngineJob(*setup[:2], **setup[2]) for name, setup in SETUPS.items()}
    runs["llama"] = jobs.LlamaJob(3, "bf16")
    trajectories = {}
    for name, job in runs.items():
        job.engine.global_steps, trajectories[name] = max(first - 1, 0), []
        for step in range(first, last + 1):
            if step:
                job.step(step)
            trajectories[name].append(job.masters())
            if step % 2 == 0:
                # As on a GPU, whose number is in every file.
                with patch("torch.serialization.location_tag", lambda storage: "cuda:7"):
                    job.engine.save_checkpoint(root / name, TAGS[step] if name == "llama" else None)
    if first == 0:
        jobs.MoEJob(2).engine.save_checkpoint(root / "experts")
    if torch.distributed.get_rank() == 0:
        runs["llama"].engine.module.config.save_pretrained(root / "config")
    return trajectories


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("zero") / "lr=[0.1]"
    before, after = on_ranks(2, train, root, 0, 4)[0], on_ranks(3, train, root, 5, 6)[0]
    return root, {name: before[name] + after[name] for name in before}


def read_each(root, out):
    from tests.engines.deepspeed.jobs import Odd

    torch.manual_seed(0)
    model = Odd()
    with patch("scale_bema.posthoc.average.STRIP", 10):
        return model.state_dict(), {n: averaged(root / n, out / n, PICKLE) for n in SETUPS}


def test_every_stage_gives_the_average_of_its_masters(runs, tmp_path):
    root, trajectories = runs
    initial, results = on_ranks(1, read_each, root, tmp_path)[0]
    for name, (result, said) in results.items():
        assert_bema(result, trajectories[name])
        assert result.keys() == initial.keys() and "plain safetensors" in said
        assert ("fp32 masters" in said) == (name != "stage0")
        assert torch.equal(result["head.weight"], result["embed.weight"])
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(SETUPS[name][1], torch.float32)
        for key in ("frozen.weight", "frozen.bias", "shift"):
            assert torch.equal(result[key].float(), initial[key].to(dtype).float()), (name, key)


def read_tags(root, out):
    config = f"--hf_config={root / 'config'}"
    listed = sorted(path for path in (root / "llama").iterdir() if path.is_dir())
    averaged(root / "llama", out / "run", PICKLE, config)
    averaged(listed, out / "list", PICKLE, config)
    folders.average(root / "llama", out / "rounded", PICKLE, config, lag=3)
    return loaded(out / "run").dtype, loaded(out / "rounded").dtype


def test_custom_tags_and_a_config_give_a_hugging_face_folder(runs, tmp_path):
    root, trajectories = runs
    assert on_ranks(1, read_tags, root, tmp_path)[0] == (torch.float32, torch.bfloat16)
    result = weights(tmp_path / "run")
    assert_bema(result, trajectories["llama"])
    assert result.keys() == trajectories["llama"][0].keys()
    torch.testing.assert_close(weights(tmp_path / "list"), result, rtol=0, atol=0)
    rounded = {key: value.bfloat16() for key, value in result.items()}
    torch.testing.assert_close(weights(tmp_path / "rounded"), rounded, rtol=0, atol=0)


def save_with_the_hook(root):
    from scale_bema import BEMAConfig
    from tests.engines.deepspeed import jobs

    runs = {
        "stage0": (jobs.EngineJob, 0, "fp16"),
        "stage2": (jobs.EngineJob, 2, "bf16"),
        "llama": (jobs.LlamaJob, 3, "bf16"),
        "lora": (jobs.LoraJob, 3, "bf16"),
        "experts": (jobs.MoEJob, 2, "bf16"),
        "pipeline": (jobs.PipelineJob, 1, "bf16"),
        "autotp": (jobs.AutoTPJob, 1),  # last, since its process groups stay
    }
    for name, (kind, *settings) in runs.items():
        job = kind(*settings)
        bema = job.attach(BEMAConfig(update_freq=2))
        for step in range(3):
            job.step(step)
        job.engine.save_checkpoint(root / name, exclude_frozen_parameters=name == "lora")
        bema.export(root / f"{name}-export", "standard")
        if name == "stage2":
            job.engine.save_checkpoint(root / "unfrozen", exclude_frozen_parameters=True)
    return [*runs]


def export_each(root, names):
    flags = PICKLE, "--weights=standard"
    for name in names:
        assert_exports(root / name, root / f"{name}-export", *flags)
    with as_the_last_release_saved():
        assert_exports(root / "stage2", root / "stage2-export", *flags)
        config = f"--hf_config={root / 'llama-export'}"
        assert_exports(root / "llama/global_step3", root / "llama-export", *flags, config)
    return export(root / "unfrozen", root / "refused", PICKLE)


def test_export_gives_what_the_hook_does_in_every_layout(tmp_path):
    names = on_ranks(2, save_with_the_hook, tmp_path)[0]
    status, said = on_ranks(1, export_each, tmp_path, names)[0]
    assert status == 2 and "was saved without frozen." in said


def read_damaged(root, out):
    said = {}
    for name, file in [
        ("stage2", "zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("stage2", "mp_rank_00_model_states.pt"),
        ("stage3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ]:
        run = shutil.copytree(root / name, out / f"{len(said)}")
        path = run / "global_step6" / file
        path.write_bytes(path.read_bytes()[:-100])
        cut = refusal(run, PICKLE)
        path.unlink()
        said[file] = cut, refusal(run, PICKLE)
    (run / "global_step4/offloaded_tensors").mkdir()
    return said, refusal(root / "experts", PICKLE, "--method=mean"), refusal(run, PICKLE)


def test_unfinished_and_unsupported_checkpoints_are_named(runs, tmp_path):
    said, experts, swapped = on_ranks(1, read_damaged, runs[0], tmp_path)[0]
    for file, (cut, missing) in said.items():
        assert f"{file} is incomplete or damaged" in cut and "--last_step 4" in cut
        assert "global_step6 is incomplete" in missing and file in missing
    assert "expert parallelism" in experts and "NVMe" in swapped
