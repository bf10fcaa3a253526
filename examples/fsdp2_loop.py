"""BEMA in an FSDP2 loop, on a regression problem whose noisy gradients make averaging pay.

torchrun --standalone --nproc_per_node 2 examples/fsdp2_loop.py OUTPUT_DIR
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from scale_bema import attach


def main(output_dir: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)
    truth = torch.randn(16, 1, device=device) / 4
    held_out = torch.randn(512, 16, device=device)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

    bema = attach(model, optimizer=optimizer)

    torch.manual_seed(1 + dist.get_rank())
    for _ in range(100):
        inputs = torch.randn(8, 16, device=device)
        targets = inputs @ truth + torch.randn(8, 1, device=device)
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    for weights in ("live", "bema"):
        with bema.swapped(weights), torch.no_grad():
            loss = nn.functional.mse_loss(model(held_out), held_out @ truth).item()
        if dist.get_rank() == 0:
            print(f"{weights} loss: {loss:.4f}")

    bema.save(output_dir / "bema_state")
    bema.export(output_dir / "bema")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
