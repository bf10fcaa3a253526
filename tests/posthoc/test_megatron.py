"""Checkpoints that Megatron wrote on real ranks: from a loop of one's own, and from `pretrain`."""

import multiprocessing
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig, MixtralConfig

from scale_bema import BEMAConfig
from tests.engines.megatron.jobs import HIDDEN, TOKENS, Setup
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import test_callback as pretraining
from tests.posthoc.folders import assert_exports, command, export, weights
from tests.posthoc.sharded import PICKLE, assert_bema, averaged, loaded

pytestmark = pytest.mark.slow

DENSE = {"dtype": torch.bfloat16, "tied": False}
# A run's name, a layout, and the steps that are made in it.
STAGES = [
    ("resharded", Setup(tp=2, vocab=36, **DENSE), range(3)),
    ("resharded", Setup(pp=2, vocab=32, **DENSE), range(3, 5)),
    ("experts", Setup(ep=2, experts=4, distributed=True, dtype=torch.bfloat16), range(3)),
]


def train(root):
    from megatron.core import dist_checkpointing, parallel_state

    trajectories = defaultdict(list)
    for name, setup, steps in STAGES:
        job = setup()
        for step in steps:
            job.step(step)
            trajectories[name].append(job.masters())
            if step % 2 == 0:
                state = {"model": job.models[0].sharded_state_dict()}
                metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
                state["optimizer"] = job.optimizer.sharded_state_dict(state, metadata=metadata)
                (folder := root / name / f"iter_{step:07d}").mkdir(parents=True, exist_ok=True)
                torch.distributed.barrier()
                dist_checkpointing.save(state, str(folder))
        parallel_state.destroy_model_parallel()
    for manager in multiprocessing.active_children():  # that of Megatron 0.16 outlives its rank
        manager.terminate()
    return trajectories


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    return root, launch(2, train, root)[0]


@pytest.mark.parametrize("name", ["resharded", "experts"])
def test_the_masters_are_averaged_into_a_checkpoint_that_megatron_loads(runs, name, tmp_path):
    root, trajectories = runs
    result, said = launch(1, averaged, root / name, tmp_path, PICKLE)[0]
    assert "fp32 masters" in said and "plain safetensors" in said
    last = trajectories[name][-1]  # earlier layouts pad the vocabulary with more rows
    assert result.keys() == last.keys()
    assert_bema(result, [{k: s[k][: len(last[k])] for k in s} for s in trajectories[name]])

    setup = replace(next(s for each, s, _ in reversed(STAGES) if each == name), pp=1, ep=1)
    step = (tmp_path / "megatron/latest_checkpointed_iteration.txt").read_text()
    loaded = launch(1, load, setup, tmp_path / f"megatron/iter_{int(step):07d}")[0]
    rounded = {key: tensor.bfloat16().float() for key, tensor in result.items()}
    torch.testing.assert_close(loaded, rounded, rtol=0, atol=0)


def load(setup, folder):
    from megatron.core import dist_checkpointing

    job = setup()
    model = job.models[0]
    state = dist_checkpointing.load(model.sharded_state_dict(), str(folder))
    assert not model.load_state_dict(state, strict=False).missing_keys
    return job.working()


def config_of(kind=LlamaConfig, **changes):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return kind(vocab_size=TOKENS, rms_norm_eps=1e-5, **sizes | heads | changes)


def hf_config(folder, kind=LlamaConfig, **changes):
    config_of(kind, **changes).save_pretrained(folder)
    return f"--hf_config={folder}"


def train_with_the_hook(root):
    """Under each way of naming the export's tensors. Returns the averages as Megatron has them."""
    from megatron.core import dist_checkpointing

    namings = {
        "megatron": {},
        "auto": {"hf_config": "auto", "hf_overrides": {"vocab_size": TOKENS}},
        "given": {"hf_config": config_of(attention_bias=True, mlp_bias=True)},
    }
    averages = {}
    for name, options in namings.items():
        job = Setup(tp=2, vocab=36, tied=False)()
        bema = job.attach(BEMAConfig(gamma=1), **options)
        for step in range(3):
            job.step(step)
        bema.save(root / name / "iter_0000003/bema_state")
        state = {"model": job.models[0].sharded_state_dict()}
        dist_checkpointing.save(state, str(root / name / "iter_0000003"))
        bema.export(root / f"{name}-export")
        with bema.swapped():
            averages[name] = job.working()
    for manager in multiprocessing.active_children():
        manager.terminate()
    return averages


def export_in_both_formats(root, name):
    assert_exports(root / name, root / f"{name}-export", PICKLE)
    status, said = export(root / name, root / f"{name}-again", PICKLE, "--format=megatron")
    assert status == 0, said


def test_a_loop_of_ones_own_is_exported_as_the_hook_does_and_back_into_megatron(tmp_path):
    for name, wanted in launch(2, train_with_the_hook, tmp_path)[0].items():
        launch(1, export_in_both_formats, tmp_path, name)
        setup, folder = Setup(vocab=36, tied=False), tmp_path / f"{name}-again/iter_0000003"
        for key, tensor in launch(1, load, setup, folder)[0].items():
            rows = TOKENS if len(tensor) == 36 else None  # the rest is padding
            torch.testing.assert_close(tensor[:rows], wanted[key][:rows], rtol=0, atol=0)


def logits_with(setup, result, tokens):
    """Of Megatron's own model, with weights that have Megatron's names."""
    job = setup()
    for name, parameter in job.models[0].named_parameters():
        parameter.data.copy_(result[job._identity(job.models[0], name)[0]])
    return job.models[0].eval()(tokens, None, None).detach()


def test_a_config_gives_a_hugging_face_model_with_the_same_logits(runs, tmp_path):
    run, tokens = runs[0] / "resharded", torch.arange(8)[None]
    config = hf_config(tmp_path / "config", attention_bias=True, mlp_bias=True)
    plain, _ = launch(1, averaged, run, tmp_path / "plain", PICKLE)[0]
    _, said = launch(1, averaged, run, tmp_path / "out", PICKLE, config)[0]
    assert "a Hugging Face folder" in said and "only shapes were compared" in said
    wanted = launch(1, logits_with, Setup(tied=False), plain, tokens)[0]
    torch.testing.assert_close(loaded(tmp_path / "out")(tokens).logits, wanted[..., :TOKENS])

    status, said = launch(1, command, run, tmp_path / "no", PICKLE, hf_config(tmp_path / "bare"))[0]
    assert status == 2 and "describes a model without decoder.layers.0" in said


def test_stacked_experts_become_mixtrals(runs, tmp_path):
    run, settings = runs[0] / "experts", {"num_local_experts": 4, "tie_word_embeddings": True}
    config = hf_config(tmp_path / "config", MixtralConfig, **settings)
    plain, _ = launch(1, averaged, run, tmp_path / "plain", PICKLE)[0]
    renamed, _ = launch(1, averaged, run, tmp_path / "out", PICKLE, config)[0]
    fc1, fc2 = (plain[f"decoder.layers.1.mlp.experts.experts.linear_fc{n}.weight"] for n in (1, 2))
    for name, experts in zip(("w1", "w3", "w2"), (*fc1.chunk(2, dim=1), fc2), strict=True):
        keys = [f"model.layers.1.block_sparse_moe.experts.{n}.{name}.weight" for n in range(4)]
        assert torch.equal(torch.stack([renamed[key] for key in keys]), experts)
    assert loaded(tmp_path / "out")


@pretraining.needs_callbacks
@pytest.mark.parametrize(
    ("flag", "stored"),
    [("", "working weights"), ("--dist-ckpt-optim-fully-reshardable", "Megatron's fp32 masters")],
)
def test_what_pretrain_saves(flag, stored, tmp_path):
    flags = f"""
        {flag} --bf16 --use-distributed-optimizer --save-interval 2 --swiglu --no-bias-swiglu-fusion
        --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
        --group-query-attention --num-query-groups 2 --ffn-hidden-size 24
    """
    run = tmp_path / "run"
    trajectory, _ = launch(2, pretraining._pretrain, run, *flags.split(), with_bema=False)[0]
    config = hf_config(tmp_path / "config", tie_word_embeddings=True)
    _, said = launch(1, averaged, run, tmp_path / "out", PICKLE, config, "--update_after=2")[0]
    assert stored in said and "only shapes" not in said and loaded(tmp_path / "out")
    result = {pretraining.FINAL_NORM: weights(tmp_path / "out")["model.norm.weight"]}
    # The trajectory is of the working weights, which round the masters to bf16.
    assert_bema(result, trajectory, update_after=2, atol=2**-7 if flag else 3e-6)

    config = hf_config(tmp_path / "other", tie_word_embeddings=True, rope_theta=500.0)
    status, said = launch(1, command, run, tmp_path / "no", PICKLE, config, "--method=mean")[0]
    assert status == 2 and "The run had rotary_base=10000" in said
