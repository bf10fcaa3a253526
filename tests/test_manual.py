"""The manual is true: its links and paths exist, and its snippets run as they are printed.

Each page runs in a folder of its own. A tiny model and a few made-up rows lie there under the names
of the Hub model and the data sets that the pages mention. Launchers give way to forked ranks, which
need not import torch again; tests/launch runs the launchers themselves.
"""

import ast
import contextlib
import dataclasses
import importlib.util
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.ranks import free_port, run_ranks

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M"

# Snippets and commands that have one of these texts are checked as far as `check_unrun_python` and
# `check_unrun_command` say. All others are run.
NOT_RUN = {
    "make ": "it builds environments, or runs this suite",
    "pip install": "it needs a package index",
    "launch/pretrain_gpt.py": "it needs megatron-core 0.21, so `make test-megatron` runs it",
    "configs/megatron/tiny.sh": "the same",
    "MegatronBEMACallback": "the same",
    "from llamafactory": "LLaMA-Factory is not installed",
    "from swift": "ms-swift is not installed",
    "from torchtitan": "torchtitan is not installed",
    "python benchmarks/": "it takes minutes, so tests/benchmarks runs it at a tiny size",
    "-m benchmarks.": "the same",
    "benchmarks/overhead.py": "the same",
}


# Links and paths


def prose(page):
    return FENCE.sub("", (ROOT / page).read_text(encoding="utf-8"))


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def headings(text):
    return [anchor(heading) for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]


def exists(folder, link):
    path, _, section = link.partition("#")
    return (folder / path).exists() and (not section or section in headings(prose(folder / path)))


def links(page):
    found = re.findall(r"\]\(([^)]+)\)", prose(page))
    relative = [link for link in found if not link.startswith("https://")]
    return [Path(page).name + link if link.startswith("#") else link for link in relative]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not exists((ROOT / page).parent, link)] == []


def test_every_page_is_in_the_readme_and_every_image_is_shown():
    assert set(PAGES[1:]) <= set(links("README.md"))
    linked = {((ROOT / page).parent / link).resolve() for page in PAGES for link in links(page)}
    assert {image.resolve() for image in ROOT.glob("docs/images/*")} <= linked


@pytest.mark.parametrize("page", PAGES)
def test_paths_of_the_repository_exist(page):
    folders = "benchmarks|configs|docs|examples|launch|scale_bema|tests|\\.ci"
    text = (ROOT / page).read_text(encoding="utf-8")
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*[\w/]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_other_files_mention_exist():
    files = [ROOT / name for name in ("Makefile", "pyproject.toml", "constraints.txt", ".ci/run")]
    for folder in ("benchmarks", "configs", "examples", "launch", "scale_bema", "tests"):
        for suffix in ("py", "c", "sh", "sbatch", "yaml", "txt", "html"):
            files += (ROOT / folder).rglob(f"*.{suffix}")
    missing = [
        f"{file.relative_to(ROOT)}: {link}"
        for file in files
        for link in re.findall(r"\bdocs/\w+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
        if not exists(ROOT, link)
    ]
    assert missing == []


def test_the_table_of_batches_has_the_tensors_of_their_classes():
    from scale_bema import batches

    table = prose("docs/batches.md").split("| Class |")[1].split("\n\n")[0]
    for row in table.splitlines()[2:]:
        _, classes, _, tensors, _ = row.split("|")
        for name in re.findall(r"`(\w+)`", classes):
            fields = dataclasses.fields(getattr(batches, name))
            declared = {field.name for field in fields if "Tensor" in str(field.type)}
            assert declared == set(re.findall(r"`(\w+)`", tensors)), name


# What the snippets take for granted. A page's Python snippets share their names, as in a notebook.


def torch_loop():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scale_bema import BEMAConfig, attach

    model, tokenizer = (
        kind.from_pretrained(MODEL) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(256, (5, 2, 8))
    batches = [{"input_ids": rows, "labels": rows} for rows in tokens]

    def train(model):
        for batch in batches:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return {
        "torch": torch,
        "attach": attach,
        "BEMAConfig": BEMAConfig,
        "model": model,
        "tokenizer": tokenizer,
        "optimizer": optimizer,
        "batches": batches,
        "train": train,
        "validation_loss": lambda model: model(**batches[0]).loss.item(),
        "reference": AutoModelForCausalLM.from_pretrained(MODEL),
        "send_to_server": lambda name, tensor: None,
    }


def averaged_loop():
    names = torch_loop()
    names["bema"] = names["attach"](names["model"], optimizer=names["optimizer"])
    names["train"](names["model"])
    return names


def deepspeed_parts():
    import deepspeed

    zero = {"stage": 3, "reduce_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    return torch_loop() | {"deepspeed": deepspeed, "config": config}


def deepspeed_loop():
    names = deepspeed_parts()
    parts = {name: names[name] for name in ("model", "optimizer", "config")}
    engine, *_ = names["deepspeed"].initialize(**parts)

    def train(engine):
        for batch in names["batches"]:
            engine.backward(engine(**batch).loss)
            engine.step()

    return names | {"engine": engine, "train": train}


def megatron_parts():
    from scale_bema.engines.megatron.cpu import patch_if_no_gpu

    patch_if_no_gpu()
    from megatron.core import distributed, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from torch.nn.functional import silu

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": silu}
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, **llama)
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, layers, 384, 16, position_embedding_type="rope")
    sharing = distributed.DistributedDataParallelConfig()
    chunks = [distributed.DistributedDataParallel(config, sharing, model)]
    optimizer_config = OptimizerConfig(lr=1e-3)
    return {
        "chunks": chunks,
        "optimizer_config": optimizer_config,
        "get_megatron_optimizer": get_megatron_optimizer,
        "optimizer": get_megatron_optimizer(optimizer_config, chunks),
    }


def transformers_trainer():
    from transformers import Trainer, TrainingArguments

    names = torch_loop()
    rows = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(24)]
    args = TrainingArguments("trained", max_steps=4, use_cpu=True)
    examples, held_out = rows[:16], rows[16:]
    trainer = Trainer(names["model"], args, train_dataset=examples, eval_dataset=held_out)
    parts = {"Trainer": Trainer, "args": args, "examples": examples, "held_out": held_out}
    return names | parts | {"trainer": trainer}


def lightning_module():
    import lightning
    import safetensors.torch
    import torch

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
    return {
        "Trainer": lightning.Trainer,
        "safetensors": safetensors,
        "module": Regressor(),
        "train_loader": loader,
        "val_loader": loader,
    }


def accelerate_loop():
    from accelerate import Accelerator

    return torch_loop() | {"accelerator": Accelerator(cpu=True)}


# Each adds its names before the snippet of that section.
PRELUDES = {
    "README.md#scale_bema": deepspeed_loop,
    "docs/quickstart.md#transformers-or-trl": transformers_trainer,
    "docs/quickstart.md#a-loop-of-your-own": deepspeed_loop,
    "docs/methods.md#methods": torch_loop,
    "docs/methods.md#in-your-own-loop": averaged_loop,
    "docs/methods.md#several-averages": torch_loop,
    "docs/hook.md#the-hook": torch_loop,
    "docs/engines.md#deepspeed": deepspeed_parts,
    "docs/engines.md#megatron-core": megatron_parts,
    "docs/engines.md#hugging-face-exports": megatron_parts,
    "docs/engines.md#plain-torch-ddp-and-fsdp": torch_loop,
    "docs/callbacks.md#callbacks": transformers_trainer,
    "docs/callbacks.md#lightning": lightning_module,
    "docs/callbacks.md#accelerate": accelerate_loop,
    "docs/batches.md#batches-for-rl": torch_loop,
}
# These run before the commands of their page.
FIRST_COMMANDS = {
    "docs/checkpoints.md": [
        "python launch/train.py --config run.yaml --output_dir run "
        "--save_every 10 --keep_checkpoints 10"
    ]
}


def write_inputs():
    from transformers import AutoModelForCausalLM, LlamaConfig

    from scale_bema.data.embedded import embedded_tokenizer

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(MODEL)
    embedded_tokenizer().save_pretrained(MODEL)

    Path("gsm8k").mkdir()
    files = ["gsm8k/train.jsonl", "gsm8k/test.jsonl", "math.jsonl", "chat.jsonl"]
    for a, file in enumerate(files):
        rows = [{"question": f"{a} + {b}?", "answer": f"#### {a + b}"} for b in range(12)]
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))

    run = {"model": MODEL, "bema": True, "zero_stage": 0, "data": {"train": files[0]}}
    Path("run.yaml").write_text(json.dumps(run | {"snapshot": False}))
    Path("train.py").write_text("print('Training.')\n")
    for folder in ("configs", "examples", "launch"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    Path("benchmarks").symlink_to(ROOT / "benchmarks")


# Running the snippets


def snippets(page, language):
    """Each with its section, as in `docs/hook.md#exports`."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return [
        (f"{page}#{headings(FENCE.sub('', text[: fence.start()]))[-1]}", fence[2])
        for fence in FENCE.finditer(text)
        if fence[1] == language
    ]


def commands(page):
    scripts = [script.replace("\\\n", "") for _, script in snippets(page, "sh")]
    return [line for script in scripts for line in script.splitlines()]


def is_run(snippet):
    return not any(text in snippet for text in NOT_RUN)


def on_ranks(count, folder, function, *args):
    preload = "tests.engines.deepspeed.preload"
    return run_ranks(count, in_folder, folder, function, *args, preload=preload)[0]


def in_folder(folder, function, *args):
    os.chdir(folder)
    return function(*args)


def run_python(sections):
    names = {"__name__": "__main__"}
    for section, code in sections:
        if section in PRELUDES:
            names |= PRELUDES[section]()
        if is_run(code):
            exec(compile(code, section, "exec"), names)
        else:
            check_unrun_python(code)


def check_unrun_python(code):
    """It compiles, and the modules of this package that it imports are there."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scale_bema"):
            assert importlib.util.find_spec(node.module), node.module


def program_of(command):
    """The number of ranks, and the words from the Python program on. No words if there is none."""
    words = shlex.split(command, comments=True)
    ranks = re.search(r"--(?:num_gpus|nproc_per_node) (\d+)", command)
    for index, word in enumerate(words):
        if word in ("scale-bema", "-m") or word.endswith(".py"):
            return int(ranks[1]) if ranks else 1, words[index:]
    return 1, []


def run_program(words, port):
    """Run it as a launcher would, and return what it printed."""
    import torch.distributed as dist

    dist.barrier()
    dist.destroy_process_group()  # programs start their own
    os.environ["MASTER_PORT"] = str(port)
    if words[0] == "scale-bema":
        words = [str(Path(sys.executable).with_name("scale-bema")), *words[1:]]
    run, sys.argv = (runpy.run_module, words[1:]) if words[0] == "-m" else (runpy.run_path, words)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            run(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, output.getvalue()
    return output.getvalue()


def run_command(command, folder):
    if "scale-bema snapshot" in command:  # these need a shell, and import no torch
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        subprocess.run(
            ["bash", "-ec", command], cwd=folder, env=os.environ | {"PATH": path}, check=True
        )
        return
    ranks, words = program_of(command)
    assert words, f"This is neither one of our programs nor listed in NOT_RUN: {command}"
    on_ranks(ranks, folder, run_program, words, free_port())


def check_unrun_command(command, folder):
    """It is valid shell. A make target exists, and a benchmark's parser knows its flags."""
    subprocess.run(["bash", "-nc", command], check=True)
    if target := re.match(r"make ([\w-]+)", command):
        assert re.search(rf"^{target[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), command
    elif "benchmarks" in command:
        _, words = program_of(command)
        usage = on_ranks(1, folder, run_program, [*words, "--help"], free_port())
        flags = {word for word in words if word.startswith("--")} - {"--config"}  # the trainer's
        assert flags <= set(re.findall(r"--[\w-]+", usage)), command


def test_no_snippet_escapes():
    texts = [(ROOT / page).read_text(encoding="utf-8") for page in PAGES]
    fences = [fence for text in texts for fence in FENCE.findall(text)]
    assert {language for language, _ in fences} <= {"python", "sh", "yaml", "text"}
    assert not [page for page in PAGES if "```" in prose(page)], "Fences must not be indented."
    assert not [text for text in NOT_RUN if not any(text in code for _, code in fences)]
    assert set(PRELUDES) <= {section for page in PAGES for section, _ in snippets(page, "python")}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_snippets(page, tmp_path):
    on_ranks(1, tmp_path, write_inputs)
    on_ranks(1, tmp_path, run_python, snippets(page, "python"))
    for _, settings in snippets(page, "yaml"):
        (tmp_path / "page.yaml").write_text(settings)
        run_command("scale-bema shapes --config page.yaml", tmp_path)
    for command in [*FIRST_COMMANDS.get(page, []), *commands(page)]:
        (run_command if is_run(command) else check_unrun_command)(command, tmp_path)
