"""The scripts in configs/megatron."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from scale_bema.report.summary import read_run
from tests.engines.megatron.launch import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(version("megatron-core") < "0.21", reason="needs megatron-core 0.21"),
]

CONFIGS = Path(__file__).parents[3] / "configs/megatron"


def command_of(script, tmp_path):
    """The world size and the flags that `script` gives torchrun."""
    launcher = tmp_path / "torchrun"
    launcher.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    launcher.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1"}
    command = [CONFIGS / script, "my data/text", tmp_path / "my run"]
    words = subprocess.check_output(command, env=environment, text=True).splitlines()
    entry = next(index for index, word in enumerate(words) if word.endswith("pretrain_gpt.py"))
    nodes = int(words[words.index("--nnodes") + 1]) if "--nnodes" in words else 1
    return nodes * int(words[words.index("--nproc_per_node") + 1]), words[entry:]


def _validate(world_size, argv):
    """Returns the data-parallel size, and the parameters outside the vocabulary's tables."""
    from megatron.training import argument_utils, arguments

    from scale_bema.engines.megatron import hf_guard
    from scale_bema.engines.megatron.hf_config import config_from_args
    from scale_bema.pretrain_gpt.entry import set_cuda_connections

    os.environ["WORLD_SIZE"] = str(world_size)
    set_cuda_connections(argv)
    torch.cuda.get_device_capability = lambda: (9, 0)  # an H100
    arguments.get_device_arch_version = lambda: 9
    sys.argv = argv[: argv.index("--bema")]
    args = arguments.parse_and_validate_args()
    assert args.data_path == ["my data/text"] and args.exit_signal_handler
    args.padded_vocab_size = 256  # as in a checkpoint
    assert config_from_args(args).model_type == ("qwen3_moe" if args.num_experts else "llama")
    args.apply_rope_fusion = args.moe_permute_fusion = False  # need Transformer Engine
    config = argument_utils.gpt_config_from_args(args).transformer
    hf_guard.check_settings(config)

    attention = 2 * config.kv_channels * (config.num_attention_heads + config.num_query_groups)
    mlp = 3 * config.ffn_hidden_size
    if config.num_moe_experts:
        mlp = config.num_moe_experts * (3 * config.moe_ffn_hidden_size + 1)
    return args.data_parallel_size, config.num_layers * config.hidden_size * (attention + mlp)


@pytest.mark.parametrize(
    ("script", "world_size", "data_parallel", "parameters"),
    [("llama3_8b.sh", 8, 4, 6.98e9), ("qwen3_30b_a3b.sh", 32, 16, 29.9e9)],
)
def test_megatrons_validator_accepts_a_large_script(
    script, world_size, data_parallel, parameters, tmp_path
):
    command = command_of(script, tmp_path)
    assert command[0] == world_size
    assert launch(1, _validate, *command) == [(data_parallel, pytest.approx(parameters, rel=1e-3))]


def test_the_tiny_script_saves_on_sigterm_and_goes_on(tmp_path):
    folder = tmp_path / "my run"
    command = [CONFIGS / "tiny.sh", folder, "--no-bema-snapshot", "--log-interval", "1"]
    command += ["--num-workers", "1"]  # they ignore SIGTERM, and Python must still exit
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if "lm loss" in line)
        job.terminate()
        job.communicate(timeout=60)
    stopped_at = int((folder / "latest_checkpointed_iteration.txt").read_text())
    assert stopped_at < 30 and (folder / f"iter_{stopped_at:07d}/bema_state").is_dir()

    command += ["--train-iters", "30", "--override-opt-param-scheduler"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("There is no GPU") == 1
    run = read_run(folder, "tiny")
    assert run.status == "Finished at step 30 of 30."
    assert run.losses[-1] < run.losses[0] - 1
    assert (folder / "bema/config.json").is_file()
    assert done.stdout.splitlines()[-3] == f"Ship {folder / 'bema'}"
