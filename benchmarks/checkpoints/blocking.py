"""How long a save in the background holds training up, beside a plain copy and DCP's `async_save`.

Start it alone or under torchrun. The times are the slowest rank's, from the second save on.
"""

import argparse
import itertools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import MODELS, llama
from benchmarks.hook.report import Table
from benchmarks.hook.timing import interleaved, timed
from scale_bema import BEMA, BEMAConfig
from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.parallel import launch, ranks
from scale_bema.train import model, trainer
from scale_bema.train.checkpoints import Checkpointer
from scale_bema.train.config import parse_config
from scale_bema.train.preemption import StopSignals
from scale_bema.train.progress import Display

Save = Callable[[], Callable[[], object]]
"""Starts a save, and returns what waits for its end."""


def compare(state: Sequence[torch.Tensor], save: Save, folder: Path, rounds: int) -> dict:
    """`state` is what the rank saves. DCP gets it under names of the rank's own."""
    copies = [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in state]
    named = {f"{ranks.rank()}.{number}": tensor for number, tensor in enumerate(state)}
    # With this setting, which needs a GPU, DCP too keeps the memory of its copy.
    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=state[0].is_cuda)

    def copy() -> Callable[[], object]:
        for target, tensor in zip(copies, state, strict=True):
            target.copy_(tensor)
        return lambda: None

    def blocked(start: Save) -> Callable[[], float]:
        def trial() -> float:
            dist.barrier()
            waits: list[Callable[[], object]] = []
            seconds = timed(lambda: waits.append(start()))()
            waits[0]()
            return ranks.all_reduce_max([seconds])[0]

        return trial

    saves = {"copy": copy, "ours": save}
    saves["DCP"] = lambda: dcp.async_save(named, storage_writer=writer).result
    samples = interleaved({name: blocked(start) for name, start in saves.items()}, rounds)
    plain, ours, theirs = (statistics.median(samples[name]) for name in saves)
    return {
        "MB a rank": round(sum(tensor.nbytes for tensor in state) / 1e6),
        "Copy, ms": round(1e3 * plain),
        "scale_bema": ours / plain,
        "DCP": theirs / plain,
    }


def averages(bema: BEMA) -> list[torch.Tensor]:
    return [*itertools.chain(*bema._average.state.values())]


def measure_hook(name: str, folder: Path, rounds: int) -> dict:
    job = ENGINES["zero3"](MODELS[name])
    bema = job.attach(BEMAConfig(update_freq=1, method="bema"))
    job.step()
    path = folder / "state"
    row = compare(averages(bema), lambda: bema.save(path, blocking=False).result, folder, rounds)
    bema.detach()
    job.close()
    return {"Save": f"bema.save, {name}", **row}


def measure_trainer(flags: list[str], folder: Path, rounds: int) -> dict:
    if ranks.rank() == 0:
        llama(layers=30).save_pretrained(folder / "source")
        embedded_tokenizer().save_pretrained(folder / "source")
    dist.barrier()
    flags = [f"--model={folder / 'source'}", f"--output_dir={folder}", "--bema", *flags]
    config = parse_config(["--keep_checkpoints=1", "--data.max_length=16", *flags])
    job = trainer.prepare(config, model.model_config(config.model), [], StopSignals(), Display())
    batch = job.batch(job.data.train, range(job.config.global_batch_size))
    job.backend.train_step(batch.share, batch.loss_tokens, 1e-4)
    moments = [state[name] for state in job.backend.optimizer_states() for name in state]
    state = [*job.backend.adapter.masters(), *moments, *averages(job.bema)]
    with Checkpointer(job) as checkpointer:

        def save() -> Callable[[], object]:
            job.step += 1
            checkpointer.save(blocking=False)
            return checkpointer.saver.wait

        tensors = [t.detach() for t in state if isinstance(t, torch.Tensor) and t.dim()]
        row = compare(tensors, save, folder, rounds)
    return {"Save": f"Trainer, {job.config.backend}, 107M in 272 tensors", **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    args, trainer_flags = parser.parse_known_args()
    warnings.simplefilter("ignore")
    launch.start(timedelta(minutes=10))
    table = Table("Blocking time, as a multiple of a plain copy (medians)", ["scale_bema", "DCP"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(ranks.broadcast_object(scratch))
        table.rows = [measure_hook(name, folder / name, args.rounds) for name in MODELS]
        table.rows.append(measure_trainer(trainer_flags, folder / "run", args.rounds))
        dist.barrier()
    if ranks.rank() == 0:
        print(table.markdown())


if __name__ == "__main__":
    main()
