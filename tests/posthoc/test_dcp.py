"""Checkpoints that `torch.distributed.checkpoint` wrote, mostly from FSDP2 on real ranks."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.engines.torch.jobs import PRELOAD, Odd, Vision, whole
from tests.posthoc import folders
from tests.posthoc.folders import command, record, refusal, write
from tests.posthoc.sharded import PICKLE, assert_bema, averaged, loaded
from tests.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

# The folder of a step within the run's, and what is saved there.
LAYOUTS = {
    "torchtitan": lambda n, model, optim: (
        f"checkpoint/step-{n}",
        {**model, "optimizer": optim, "train_state": {"step": n}},
    ),
    "beside": lambda n, model, optim: (f"step_{n}", {"model": model, "optim": optim}),
    "app": lambda n, model, optim: (f"{n}", {"app": {"model": model, "optim": optim}}),
    "unusual": lambda n, model, optim: (f"save{9 - n}", {"net": model, "adam": optim, "step": n}),
}


def train(root, first, last):
    torch.manual_seed(0)
    model = Odd()
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02)
    if first:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=root / f"beside/step_{first - 1}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    trajectory = []
    for step in range(first, last + 1):
        if step:
            model(step).backward()
            optimizer.step()
            optimizer.zero_grad()
        trajectory.append({key: whole(t).clone() for key, t in model.state_dict().items()})
        for name, layout in LAYOUTS.items() if step % 2 == 0 else ():
            folder, state = layout(step, *get_state_dict(model, optimizer))
            dcp.save(state, checkpoint_id=root / name / folder)
    return trajectory


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    before = run_ranks(3, train, root, 0, 4, preload=PRELOAD)[0]
    return root, before + run_ranks(2, train, root, 5, 10, preload=PRELOAD)[0]


@pytest.mark.parametrize(
    ("layout", "strip"), [("torchtitan", 10), *((layout, 1 << 21) for layout in [*LAYOUTS][1:])]
)
def test_the_model_and_the_steps_are_found(runs, layout, strip, tmp_path, monkeypatch):
    monkeypatch.setattr("scale_bema.posthoc.average.STRIP", strip)
    root, trajectory = runs
    result, said = averaged(root / layout, tmp_path / "out", PICKLE)
    assert_bema(result, trajectory)
    assert "plain safetensors" in said and "--hf_config" in said
    Odd().load_state_dict(result)


def test_a_shell_glob_is_put_in_order(runs, tmp_path):
    root, trajectory = runs
    result, _ = averaged(sorted(root.glob("torchtitan/*/*")), tmp_path, PICKLE, "--update_after=2")
    assert_bema(result, trajectory, update_after=2)
    assert record(tmp_path)["checkpoints"] == [4, 6, 8, 10]


def test_a_link_to_a_checkpoint_does_not_count_again(tmp_path):
    for step in (1, 2):
        state = {"w": torch.full((1,), float(step))}
        dcp.save({"model": state}, checkpoint_id=tmp_path / f"run/step-{step}")
    (tmp_path / "run/latest").symlink_to("step-2")
    assert folders.average(tmp_path / "run", tmp_path / "out", PICKLE, method="mean")["w"] == 1.5


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


DAMAGE = {
    "is incomplete: it has no .metadata": lambda folder: (folder / ".metadata").unlink(),
    "is incomplete: it has no __1_0.distcp": lambda folder: (folder / "__1_0.distcp").unlink(),
    "__0_0.distcp is incomplete": lambda folder: cut(folder / "__0_0.distcp"),
    ".metadata is incomplete or damaged": lambda folder: cut(folder / ".metadata"),
    "is incomplete": lambda folder: [path.unlink() for path in folder.iterdir()],
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_unfinished_checkpoint_is_named_and_can_be_left_out(runs, message, tmp_path):
    run = shutil.copytree(runs[0] / "beside", tmp_path / "run")
    DAMAGE[message](run / "step_10")
    said = refusal(run, PICKLE, "--last_step=10")
    assert str(run / "step_10") in said and message in said and "--last_step 8" in said
    assert_bema(averaged(run, tmp_path / "out", PICKLE, "--last_step=8")[0], runs[1][:9])


def test_a_file_of_zeros_is_named_without_advice_to_unpickle_more(runs, tmp_path):
    file = shutil.copytree(runs[0] / "beside", tmp_path / "run") / "step_10/__0_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    said = refusal(tmp_path / "run", PICKLE)
    assert f"{file} is incomplete or damaged" in said and "weights_only" not in said


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "file",
    [
        "step-5/.metadata",
        "best/.metadata",
        "checkpoint-5/pytorch_model_fsdp_0/.metadata",
        "global_step5/mp_rank_00_model_states.pt",
        "tag/zero_pp_rank_0_mp_rank_00_model_states.pt",
    ],
)
def test_nothing_is_unpickled_without_the_flag(file, tmp_path):
    path, mark = tmp_path / "run" / file, tmp_path / "unpickled"
    path.parent.mkdir(parents=True)
    (torch.save if path.suffix else lambda x, p: p.write_bytes(pickle.dumps(x)))(Touch(mark), path)
    plain = tmp_path / "plain"
    write(plain / "checkpoint-5", {"w": torch.ones(1)})
    for inputs, flag in [
        (tmp_path / "run", "--method=mean"),
        ([path.parent, plain / "checkpoint-5"], "--method=mean"),
        (plain, f"--initial={path.parent}"),
    ]:
        status, said = command(inputs, tmp_path / "out", flag)
        assert status == 2 and PICKLE in said and "can run any code" in said
    assert not mark.exists()
    assert command(tmp_path / "run", tmp_path / "out", "--method=mean", PICKLE)[0] == 2
    assert mark.exists()


def test_safetensors_win_over_the_shards_beside_them(tmp_path):
    for step in (1, 2):
        folder = write(tmp_path / f"run/checkpoint-{step}", {"w": torch.full((1,), float(step))})
        dcp.save({"model": {"w": torch.zeros(1)}}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    for flags in ([], [PICKLE]):
        out = tmp_path / f"out{len(flags)}"
        assert folders.average(tmp_path / "run", out, *flags, method="mean")["w"] == 1.5
    assert "no tensor under" in refusal(tmp_path / "run", "--method=mean", "--model_key=a")


def test_the_user_chooses_between_two_models(tmp_path, monkeypatch):
    monkeypatch.setattr("scale_bema.posthoc.average.STRIP", 10)
    states = [Vision().state_dict() for _ in range(2)]  # with channels_last and a scalar
    for step, state in enumerate(states):
        state["norm.running_mean"] += step
        both = {"student": state, "teacher": Odd().state_dict()}
        dcp.save(both, checkpoint_id=tmp_path / f"run/step-{step}")
    flags = tmp_path / "run", PICKLE, "--method=mean"
    assert "under 'student', 'teacher'. Say which is the model with --model_key" in refusal(*flags)
    assert "no tensor under --model_key pupil" in refusal(*flags, "--model_key=pupil")
    result = folders.average(flags[0], tmp_path / "out", *flags[1:], model_key="student")
    means = {
        key: (states[0][key] + states[1][key]) / 2 for key in dict(Vision().named_parameters())
    }
    torch.testing.assert_close(result, dict(states[1] | means))


def test_a_wrapped_model_with_fused_experts_becomes_a_hugging_face_folder(tmp_path):
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"hidden_size": 8, "moe_intermediate_size": 6, "num_experts": 3, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes, **heads)
    models = [AutoModelForCausalLM.from_config(config) for _ in range(3)]
    models[0].save_pretrained(tmp_path / "initial")
    for step in (1, 2):
        wrapper = torch.nn.ModuleDict({"lm": models[step], "probe": torch.nn.Linear(1, 1)})
        dcp.save({"model": wrapper.state_dict()}, checkpoint_id=tmp_path / f"run/step-{step}")
    flags = PICKLE, f"--initial={tmp_path / 'initial'}", "--update_freq=1"
    result, said = averaged(tmp_path / "run", tmp_path / "out", *flags)
    assert "a Hugging Face folder" in said and "no part of that model: probe.weight" in said
    assert result.keys() == folders.weights(tmp_path / "initial").keys()
    trajectory = [{key: p.detach() for key, p in m.named_parameters()} for m in models]
    assert_bema(loaded(tmp_path / "out").state_dict(), trajectory, update_freq=1)

    config.vocab_size = 12
    config.save_pretrained(tmp_path / "run")
    flags = PICKLE, "--method=mean"
    said = refusal(tmp_path / "run", *flags, f"--hf_config={tmp_path / 'run'}")
    assert "has shape (11, 8), not (12, 8)" in said
    status, said = command(tmp_path / "run", tmp_path / "plain", *flags)
    assert status == 0 and "plain safetensors" in said and "does not fit" in said


@pytest.mark.parametrize(
    ("config", "status", "words"),
    [
        ({"model_type": "llama", "hidden_size": "n/a"}, 2, "hidden_size"),
        ({"model_type": "llama", "hidden_act": "unheard_of"}, 2, "unheard_of"),
        ({"model_type": "llama", "hidden_act": "own", "auto_map": {}}, 0, "were not compared"),
        ({"model_type": "ones_own"}, 0, "were not compared"),
    ],
)
def test_a_given_config_is_unchecked_only_if_its_code_is_missing(config, status, words, tmp_path):
    dcp.save({"model": {"w": torch.ones(2)}}, checkpoint_id=tmp_path / "run/step-1")
    (tmp_path / "given.json").write_text(json.dumps(config))
    flags = PICKLE, "--method=mean", f"--hf_config={tmp_path / 'given.json'}"
    returned, said = command(tmp_path / "run", tmp_path / "out", *flags)
    assert returned == status and words in said
    assert (tmp_path / "out").exists() == (status == 0)
