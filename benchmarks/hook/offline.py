"""Time and memory of `scale-bema export`, for two models of which one is ten times the other."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from benchmarks.hook.models import llama
from benchmarks.hook.report import Table
from benchmarks.hook.timing import extra_mib, timed
from scale_bema.cli.main import main
from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.train.config import parse_config
from scale_bema.train.run import train

_ONE_STEP = (
    "--bema.method bema --bema.tune false --steps 1 --zero_stage 0 "
    "--data.max_length 8 --data.max_eval_examples 1 "
    "--snapshot.enabled false"
)


def measure(args: Namespace) -> Table:
    table = Table("scale-bema export of a BEMA model in fp32", ["Extra MiB"])
    for layers in (3, 32):
        with tempfile.TemporaryDirectory(dir=args.output_dir) as name:
            source, run, out = (str(Path(name, part)) for part in ("source", "run", "out"))
            model = llama(layers)
            model.save_pretrained(source)
            embedded_tokenizer().save_pretrained(source)
            train(parse_config(["--model", source, "--output_dir", run, *_ONE_STEP.split()]))
            export = partial(main, ["export", run, "--output_dir", out])
            table.rows.append(
                {
                    "Model": f"{model.num_parameters() / 1e6:.0f}M",
                    "Weights, MiB": model.num_parameters() * 4 / 2**20,
                    "Extra MiB": extra_mib(export),
                    "Seconds": timed(export)(),
                }
            )
    return table
