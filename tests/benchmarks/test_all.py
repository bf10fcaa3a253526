"""Every benchmark, at a size at which it only shows that it still runs and reports."""

import json
import lzma
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks.hook.__main__ import PARTS as HOOK_PARTS
from benchmarks.scaling import report
from benchmarks.scaling.local_hosts import why_unavailable
from tests import ROOT
from tests.benchmarks import tiny
from tests.integrations.megatron_lm import runs as megatron_runs
from tests.ranks import RankFailed, run_ranks
from tests.train import runs

pytestmark = pytest.mark.slow

BENCHMARKS = ROOT / "benchmarks"
SHORT = ("--pairs=2", "--block_steps=1", "--repeats=1")
COVERED = set()


def covers(*names):
    """Enters a test as that of these files in benchmarks/."""
    COVERED.update(names)
    return lambda test: test


def test_every_benchmark_has_a_test():
    programs = {
        str(path.relative_to(BENCHMARKS).with_suffix(""))
        for path in BENCHMARKS.rglob("*.py")
        if '__name__ == "__main__"' in path.read_text()
    }
    assert programs | {f"hook/{part}" for part in HOOK_PARTS} == COVERED


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    run_ranks(1, runs.small_model, folder / "model", preload="tests.engines.deepspeed.preload")
    runs.write_sums(folder / "train.jsonl", 200)
    runs.write_sums(folder / "test.jsonl", 40, start=200)
    speeches = (" ".join(map(str, range(start, start + 200))) for start in range(40))
    (folder / "speeches.txt.xz").write_bytes(lzma.compress("\n".join(speeches).encode()))
    return folder


@pytest.fixture
def run(inputs, capsys):
    """Returns what the benchmark printed. Without `ranks`, no launcher has started it."""

    def run(name, *arguments, ranks=None, engine="deepspeed"):
        capsys.readouterr()
        preload = f"tests.engines.{engine}.preload"
        run_ranks(ranks or 1, tiny.main, name, arguments, inputs, not ranks, preload=preload)
        return capsys.readouterr().out

    return run


def python(*words, **env):
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def column(printed, title):
    """The cells under `title`, in the first Markdown table that has it."""
    cells, place = [], None
    for line in printed.splitlines():
        row = [cell.strip() for cell in line.strip("|").split("|")]
        if place is None:
            place = row.index(title) if title in row and line.startswith("|") else None
        elif not line.startswith("|"):
            break
        elif row[0] != "---":
            cells.append(row[place])
    return cells


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def results_in(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]


def assert_measured(result, ranks, tokens_a_step=None):
    assert result["ranks"] == ranks and result["state_bytes"] > 0
    assert len(result["pairs"]) == 2 and min(result["update_seconds"]) > 0
    for block in (pair[side] for pair in result["pairs"] for side in ("with", "without")):
        assert min(block["seconds"], block["peak_bytes"], block["tokens"]) > 0
        assert tokens_a_step in (None, block["tokens"])
    assert result["calls"].keys() >= {"swap", "save", "export"}


@covers("overhead", "held_out_loss")
def test_overhead_adds_a_file_for_each_launch_and_leaves_the_run_alone(run, inputs, tmp_path):
    real, reports = tmp_path / "run", tmp_path / "reports"
    flags = runs.flags(inputs, real, "--bema.update_after=2", "--bema.tune=false")
    runs.run(1, flags)
    before = files_in(real)
    flags += ["--steps=30", "--save_every=1", "--data.cache_dir", real / "cache"]
    run("overhead", "--report_dir", reports, *SHORT, *flags, ranks=2)
    [first] = files_in(reports).items()
    megatron = "--engine=megatron", "--tensor_model_parallel_size=2", "--label=TP 2"
    printed = run(
        "overhead", "--report_dir", reports, *SHORT, *flags, *megatron, ranks=2, engine="megatron"
    )

    assert files_in(real) == before
    assert len(files_in(reports)) == 2 and first in files_in(reports).items()
    for result in results_in(reports):
        assert_measured(result, ranks=2)
    assert column(printed, "Job") == ["TP 2"]
    assert run("held_out_loss", real).count("in Transformers") == 2


@megatron_runs.needs_entry
def test_overhead_with_megatrons_flags(tmp_path):
    real, reports = tmp_path / "run", tmp_path / "reports"
    real.mkdir()
    [data] = megatron_runs.launch(1, megatron_runs.write_corpora, real)
    before = files_in(real)
    logs = f"--tensorboard-dir {real}/tensorboard --log-progress"
    flags = megatron_runs.argv(real, f"{data} {megatron_runs.TP_PP} {logs} --train-iters 30")
    arguments = ["--report_dir", reports, *SHORT, *flags]
    megatron_runs.launch(4, tiny.main, "overhead", arguments, None, False)

    assert files_in(real) == before
    [result] = results_in(reports)
    assert_measured(result, ranks=4, tokens_a_step=4 * 8)
    assert result["label"].startswith("Megatron-LM TP 2 × PP 2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps=50"], "error: The benchmark needs a job with more than 93 steps left"),
        (["--report_dir", __file__], "error: Cannot write to --report_dir"),
        (["--pairs=0"], "must be from 1"),
    ],
)
def test_overhead_refuses_bad_input(run, tmp_path, flags, message):
    with pytest.raises(RankFailed, match=message):
        run("overhead", "--report_dir", tmp_path, *flags)


@covers("scaling/local_hosts")
def test_overhead_counts_what_two_hosts_send(inputs, tmp_path):
    launcher = "mpi" if find_spec("mpi4py") and not why_unavailable("mpi") else "torchrun"
    if reason := why_unavailable(launcher):
        pytest.skip(reason)
    hosts = "benchmarks.scaling.local_hosts", "--launcher", launcher, "--limit=240"
    flags = runs.flags(inputs, tmp_path / "run", "--steps=30")
    python("-m", *hosts, "benchmarks/overhead.py", "--report_dir", tmp_path, *SHORT, *flags)

    [result] = results_in(tmp_path)
    assert_measured(result, ranks=2)
    assert result["hosts"] == 2
    # The state is three values for each of a rank's weights. An export brings one rank's weights
    # to the other, and a step gathers all of them at least once.
    half = result["state_bytes"] / 3
    [nothing], [export] = result["calls"]["nothing"], result["calls"]["export"]
    assert nothing["sent_bytes"] < half < export["sent_bytes"]
    assert result["pairs"][0]["without"]["sent_bytes"] > 2 * half


@covers("scaling/report")
def test_the_report_of_several_launches(tmp_path, monkeypatch, capsys):
    def block(seconds):
        return {"seconds": seconds, "tokens": 600, "steps": 2, "peak_bytes": 2**20, "sent_bytes": 8}

    pairs = [{"without": block(2), "with": block(seconds)} for seconds in (2, 3, 2.4)]
    calls = {name: [block(0.5)] for name in ("nothing", "swap", "save", "export")}
    result = {"version": 1, "label": "a", "hosts": 1, "hardware": "", "state_bytes": 0}
    result |= {"pairs": pairs, "calls": calls, "update_seconds": [1], "update_device_seconds": 0}
    for ranks in (16, 2):
        (tmp_path / f"overhead-{ranks}.json").write_text(json.dumps(result | {"ranks": ranks}))
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path)])
    report.main()

    printed = capsys.readouterr().out
    assert column(printed, "Ranks") == ["2", "16"]
    assert column(printed, "Tokens/s with") == ["250 (200 to 300)"] * 2
    assert column(printed, "Slower, %") == ["+20.0 (+0.0 to +50.0)"] * 2
    assert column(printed, "A step with") == ["4"] * 2
    assert (tmp_path / "overhead.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "overhead-cut.json").write_text('{"version": 1}')
    with pytest.raises(SystemExit, match=r"Cannot read .*overhead-cut"):
        report.main()


@covers("hook/__main__", "hook/kernels", "hook/update", "hook/swap", "hook/growth")
@pytest.mark.parametrize(
    ("part", "engines", "title"),
    [
        ("kernels", ["torch"], "× add_"),
        ("update", ["zero3"], "TRL"),
        ("swap", ["torch", "zero2", "zero3"], "In"),
        ("swap", ["megatron"], "Out"),
        ("growth", ["zero3"], "export"),
    ],
)
def test_hook(run, tmp_path, part, engines, title):
    flags = "--rounds=1", "--output_dir", tmp_path, "--engines", *engines
    engine = "megatron" if "megatron" in engines else "deepspeed"
    figures = column(run("hook.__main__", part, *flags, engine=engine), title)
    assert len(figures) >= len(engines) and min(map(float, figures)) > 0
    assert (tmp_path / f"{part}.png").exists()


@covers("hook/gpu_update", "hook/gpu_step")
def test_hook_on_the_pretend_device(tmp_path):
    parts = "gpu_update", "gpu_step"
    both = f"""if True:
        import sys
        from benchmarks.hook.__main__ import main
        for part in {parts}:
            sys.argv[1:] = part, "--tiny", "--rounds=1", "--output_dir", {str(tmp_path)!r}
            main()
    """
    python("-m", "tests.gpu.pretend", sys.executable, "-c", both)
    assert all(json.loads((tmp_path / f"{part}.json").read_text())["targets"] for part in parts)


@covers("checkpoints/__main__", "checkpoints/metadata")
def test_checkpoints_metadata(run):
    printed = run("checkpoints.__main__", "metadata", "--ranks=32", "--layers=4")
    assert column(printed, "Layout") == ["ZeRO-3", "ZeRO-2", "Megatron"]
    # Two stores of three groups, and each of 39 tensors has a piece on every rank.
    assert int(column(printed, "Pieces")[0].replace(",", "")) >= 2 * 3 * 39 * 32
    assert len(column(printed, "Loaded as")) == 12


@covers("checkpoints/offline")
def test_checkpoints_offline(run):
    printed = run("checkpoints.offline", "--ranks=8", "--layers=1")
    assert column(printed, "Files") == column(printed, "Opens") == ["4", "32"]


@covers("checkpoints/blocking")
def test_checkpoints_blocking(run):
    assert len(column(run("checkpoints.blocking", "--rounds=1"), "scale_bema")) == 3


@covers("checkpoints/throughput")
def test_checkpoints_throughput(run):
    assert column(run("checkpoints.throughput", "--rounds=1"), "Program").count("DCP") == 2


@covers("checkpoints/export")
def test_checkpoints_export(run):
    printed = run("checkpoints.export", "--rounds=1", "--max_file_bytes=40000", ranks=2)
    assert "2 ranks, 4 files" in printed and len(column(printed, "Sent")) == 3


@covers("average")
@pytest.mark.parametrize(
    ("engine", "formats"),
    [("deepspeed", ["safetensors", "zero", "fsdp2"]), ("megatron", ["megatron"])],
)
def test_average(run, engine, formats):
    printed = run("average", "--layers=1", "--checkpoints=2", "--formats", *formats, engine=engine)
    assert re.findall(r"^(\w+) .* peak \d+ MiB$", printed, re.MULTILINE) == formats


@covers("constant_rate")
@megatron_runs.needs_entry
def test_constant_rate(tmp_path):
    # To spare most of the imports, the runs find their data made, and have one rank.
    [data] = megatron_runs.launch(1, megatron_runs.write_corpora, tmp_path)
    for name in ("constant", "decay"):
        (tmp_path / name / "data").mkdir(parents=True)
        (tmp_path / name / "data/text.idx").touch()
    one_rank = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0"
    torchrun = tmp_path / "torchrun"
    torchrun.write_text(f'#!/bin/sh\nshift 3\n{one_rank} exec "{sys.executable}" "$@"\n')
    torchrun.chmod(0o755)
    flags = f"--steps=20 --lr-warmup-iters=2 --eval-iters=1 --seq-length=8 {data}".split()
    flags += ["--plot", tmp_path / "rates.png"]
    path = f"{tmp_path}:{os.environ['PATH']}"
    printed = python("benchmarks/constant_rate.py", tmp_path, *flags, PATH=path)
    rows = [line.split(" | ") for line in printed.splitlines()[1:]]
    # The runs part ways only in the last fifth.
    assert [constant == decayed for _, constant, _, decayed in rows[::19]] == [True, False]
    assert (tmp_path / "rates.png").exists()


@covers("kills")
def test_kills(run):
    assert "All 1 runs ended bit-identical" in run("kills", "--kills=1")


@covers("metrics_dump")
def test_metrics_dump(run):
    assert column(run("metrics_dump", "--points=1000"), "Points") == ["1,000"]


@covers("snapshot")
def test_snapshot(run):
    assert run("snapshot", "--files=5").count(" s, CPU ") == 5
    assert re.search(r"^base64url( +[\d.]+%){6}$", run("snapshot", "--misses"), re.MULTILINE)
    assert "0 findings in 0 of" in run("snapshot", "--scan", ROOT / "launch")


@covers("step_preparation")
def test_step_preparation(run, inputs):
    printed = run("step_preparation", inputs / "train.jsonl", "--ranks=2", "--copies=2")
    assert column(printed, "Packed") == ["True", "True", "False", "False"]


@covers("token_cache")
def test_token_cache(run, inputs, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for file in (inputs / "model").iterdir():
        (model / file.name).symlink_to(file)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (model / "chat_template.jinja").write_text(template)
    flags = "--model", model, "--rows=150", "--rounds=1"
    printed = run("token_cache", inputs / "train.jsonl", *flags)
    assert column(printed, "Rows") == ["150", "1500"] * 3 and "SIGTERM" in printed


@covers("trainer_speed")
def test_trainer_speed(run, inputs):
    printed = run("trainer_speed", inputs / "train.jsonl", "--cases=gsm8k", "--steps=1")
    rates = re.findall(r"^\| gsm8k \| \S+ \| ([\d.]+) ", printed, re.MULTILINE)
    assert len(rates) == 4 and min(map(float, rates)) > 0


@covers("working_weights")
def test_working_weights(run):
    printed = run("working_weights", "--rates=1e-3", "--steps=10")
    assert column(printed, "Method") == ["BEMA", "Power"]


@covers("study/__main__")
def test_study(run, inputs, tmp_path):
    data = "--train", inputs / "train.jsonl", "--eval", inputs / "test.jsonl"
    printed = run("study.__main__", *data, "--seeds=1", "--output_dir", tmp_path)
    assert all(f"| {task}, constant |" in printed for task in ("sums", "LoRA", "from scratch"))
    assert (tmp_path / "study.png").exists()


@covers("windows")
def test_windows(run, inputs):
    printed = run("windows", inputs / "speeches.txt.xz", "--checkpoints=4", "--steps=8")
    [(kept, exported)] = re.findall(r"^17 \| ([\d.]+) \| ([\d.]+)", printed, re.MULTILINE)
    assert float(exported) == pytest.approx(float(kept), abs=1e-3)
