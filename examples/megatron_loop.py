"""BEMA in a Megatron-Core loop of your own: a small GPT on two tensor ranks learns to count.

torchrun --nproc_per_node 2 examples/megatron_loop.py OUTPUT_FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from scale_bema import BEMAConfig, attach
from scale_bema.engines.megatron.cpu import patch_if_no_gpu

VOCAB, SEQ_LEN, ROWS, STEPS = 64, 16, 8, 30


def build():
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=2,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, SEQ_LEN).cuda()
    sharing = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    chunks = [distributed.DistributedDataParallel(config, sharing, model)]
    settings = OptimizerConfig(lr=1e-2, use_distributed_optimizer=True)
    return chunks, get_megatron_optimizer(settings, chunks)


def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(SEQ_LEN, device="cuda").expand(ROWS, -1)
    losses = model(tokens, positions, None, labels=(tokens + 1) % VOCAB)
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def run(chunks, seed, *, train):
    generator = torch.Generator().manual_seed(1000 * seed + parallel_state.get_data_parallel_rank())
    tokens = torch.randint(VOCAB, (ROWS, SEQ_LEN), generator=generator).cuda()
    chunks[0].train(train)
    with torch.set_grad_enabled(train):
        [result] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter([tokens]),
            model=chunks,
            num_microbatches=1,
            seq_length=SEQ_LEN,
            micro_batch_size=ROWS,
            forward_only=not train,
        )
    return result["loss"]


def main(folder):
    patch_if_no_gpu()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks, optimizer = build()

    bema = attach(chunks, BEMAConfig(update_freq=2), optimizer=optimizer)

    for step in range(STEPS):
        chunks[0].zero_grad_buffer()
        optimizer.zero_grad()
        run(chunks, step, train=True)
        optimizer.step()

    bema.tune(lambda: run(chunks, STEPS, train=False))  # optional
    for weights in ("live", "ema", "bema"):
        with bema.swapped(weights):
            loss = run(chunks, STEPS + 1, train=False)
        if dist.get_rank() == 0:
            print(f"{weights} loss after {bema.step} steps: {loss:.4f}")
    bema.export(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
