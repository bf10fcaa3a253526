"""`scale-bema shapes` prints what real ranks build."""

import json
import re
from importlib.util import find_spec

import pytest

from scale_bema.cli.main import main
from scale_bema.data import DataConfig, load_data
from tests import ROOT
from tests.ranks import run_ranks
from tests.train.backends.megatron import runs


def printed(argv, capsys):
    capsys.readouterr()
    assert main(["shapes", *argv]) == 0
    rows = re.findall(r"^\w+ +(\w+\.\w+) +(\[.*\]) +(\w+)", capsys.readouterr().out, re.MULTILINE)
    return {name: (json.loads(shape), dtype) for name, shape, dtype in rows}


def _watch_a_run(argv):
    """The last of each kind is the one that is used: earlier ones are steps on the way to it."""
    from scale_bema.batches.fields import Checked
    from scale_bema.train.backends import log_probs
    from scale_bema.train.backends.batching import Batching

    seen, check, divide = {}, Checked.__post_init__, Batching.micro_batches

    def record(batch):
        check(batch)
        for name, tensor in batch._tensors().items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            seen[f"{type(batch).__name__}.{name}"] = (list(tensor.shape), dtype)

    def divide_and_record(batching, *step):
        seen.clear()  # of the checks of the model
        mine = divide(batching, *step)
        on_the_way = ("GlobalBatch.", "MicroBatch.") if batching.packing else "GlobalBatch."
        for name in [name for name in seen if name.startswith(on_the_way)]:
            del seen[name]
        return mine

    Checked.__post_init__, Batching.micro_batches = record, divide_and_record
    log_probs.CPU_LOGITS = 1
    runs.train(argv)
    return seen


SPLIT = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
RUNS = {
    "tp2-pp2-sequence": (4, "megatron", SPLIT | {"sequence_parallel": True, "precision": "bf16"}),
    "cp2-dp2": (4, "megatron", {"context_parallel_size": 2}),
    "cp2-unpacked": (2, "megatron", {"context_parallel_size": 2, "packing": False}),
    "zero3": (2, "deepspeed", {}),
    "zero3-unpacked": (2, "deepspeed", {"packing": False}),
}
PRELOADS = {
    "megatron": "tests.engines.megatron.preload",
    "deepspeed": "tests.engines.deepspeed.preload",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_printed_shapes_are_those_on_real_ranks(name, llama, tmp_path, capsys, monkeypatch):
    world_size, engine, settings = RUNS[name]
    if find_spec(engine) is None:
        pytest.skip(f"{engine} is not installed")
    file = tmp_path / "alike.jsonl"
    file.write_text("".join(f'{{"prompt": "Say {n}.", "response": "{n}!!"}}\n' for n in range(7)))
    data = DataConfig(train=str(file), eval=str(file))
    # Seven rows need a filler, and leave no micro-batch of fillers alone, which would be narrower.
    # Packed rows are all alike with eight.
    one_step = {"global_batch_size": 7 if "packing" in settings else 8, "exit_after_steps": 1}
    monkeypatch.setattr("scale_bema.train.backends.log_probs.CPU_LOGITS", 1)
    argv = runs.flags(llama, data, tmp_path / "run", engine, **settings | one_step)
    seen = run_ranks(world_size, _watch_a_run, argv, preload=PRELOADS[engine])

    example = load_data(data, runs.embedded_tokenizer()).train[0]
    assert len(example.tokens) % 2, "the layouts are meant to need padding"
    lengths = [f"--seq_len={len(example.tokens)}", f"--response_len={example.response_len}"]
    table = printed([*argv, *lengths, f"--world_size={world_size}"], capsys)
    assert {name for rank in seen for name in rank} == table.keys()
    for rank in seen:
        assert rank == {name: table[name] for name in rank}


def test_a_config_alone_is_enough(capsys):
    table = printed(["--config", str(ROOT / "configs/megatron/tp2_pp2.yaml")], capsys)
    assert table["PackedStageInput.cu_seqlens"] == ([3], "int32")
    assert table["LogitChunk.logits"] == ([128, 256], "float32")
    assert table["StageActivation.hidden"] == ([256, 1, 96], "float32")


def test_without_the_models_config_its_sizes_are_names(tmp_path, capsys):
    argv = ["shapes", f"--config={ROOT}/configs/megatron/llama3_70b.yaml", f"--model={tmp_path}"]
    (tmp_path / "config.json").write_text("not JSON")  # fails as a gated model does, with no hub
    assert main([*argv, "--world_size=64"]) == 0
    out, err = capsys.readouterr()
    assert "the layout is not checked" in err
    assert re.search(r"PackedBatch\.tokens +\[1, 4096\]", out)
    assert re.search(r"StageActivation\.hidden +\[512, 1, hidden_size\]", out)
    assert re.search(r"LogitChunk\.logits +\[chunk_len, local_vocab\]", out)
    assert main([*argv, "--world_size=48"]) == 2
    assert "a multiple of 32, and it is 48" in capsys.readouterr().err

    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_hidden_layers": 80}
    sizes |= {"vocab_size": 128256, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    table = printed(argv[1:], capsys)
    assert table["StageActivation.hidden"] == ([512, 1, 8192], "bfloat16")
    assert table["LogitChunk.logits"] == ([2**24 // 16128, 16128], "bfloat16")


def test_a_layout_that_cannot_work_is_an_error(capsys):
    assert main(["shapes", "--engine", "megatron", "--tensor-model-parallel-size", "4"]) == 2
    assert "does not divide the model's 6 KV heads" in capsys.readouterr().err
