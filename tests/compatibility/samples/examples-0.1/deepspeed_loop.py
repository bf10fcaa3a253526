"""BEMA in a DeepSpeed loop of your own, with checkpoints that resume.

deepspeed --num_gpus 2 examples/deepspeed_loop.py --output_dir runs/deepspeed_loop
"""

import argparse
from pathlib import Path

import deepspeed
import torch
from torch import nn

from scale_bema import BEMAConfig, attach
from scale_bema.engines.deepspeed import cpu

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--steps", type=int, default=200)
args, _ = parser.parse_known_args()  # the launcher adds --local_rank

cpu.prepare()  # only for a machine without a GPU
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.02),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1_000_000},
    },
)
bema = attach(engine, BEMAConfig(update_freq=5))
if (args.output_dir / "checkpoints").exists():
    engine.load_checkpoint(args.output_dir / "checkpoints")  # brings the average with it


def loss_on(seed: int, rows: int, noise: float) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 16, generator=generator)
    targets = inputs[:, :1].tanh() + noise * torch.randn(rows, 1, generator=generator)
    return nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device))


while engine.global_steps < args.steps:
    seed = 1 + engine.global_steps * engine.world_size + engine.global_rank
    engine.backward(loss_on(seed, rows=8, noise=0.5))
    engine.step()
engine.save_checkpoint(args.output_dir / "checkpoints")

for weights in ("live", "ema", "bema"):
    with bema.swapped(weights), torch.no_grad():
        loss = loss_on(seed=0, rows=1000, noise=0).item()
    if engine.global_rank == 0:
        print(f"{weights} loss at step {bema.step}: {loss:.4f}")
bema.export(args.output_dir / "bema")
