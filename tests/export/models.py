"""Tiny published models, fine-tuned for a few steps with the hook."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from scale_bema import BEMAConfig, attach
from scale_bema.data.embedded import embedded_tokenizer

transformers.logging.disable_progress_bar()

TINY = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


def build(model_type="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | {"initializer_range": 0.3} | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def publish(folder, model_type="llama", **changes):
    """Save a model with a tokenizer, and load it from there."""
    build(model_type, **changes).save_pretrained(folder)
    embedded_tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)


def fine_tune(model, loss=lambda model: model(TOKENS, labels=TOKENS).loss):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    bema = attach(model, BEMAConfig(update_freq=1, method="bema"), optimizer=optimizer)
    for _ in range(3):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    return bema


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
