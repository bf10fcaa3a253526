"""torch in place of the CUDA kernels that Transformer Engine's layers and its Adam call."""

import torch
from torch.nn import functional

from tests.with_transformer_engine import fp8


def multi_tensor_l2norm(chunk_size, skip, tensor_lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in tensor_lists[0]])
    return norms.norm().view(1), norms


def multi_tensor_scale(chunk_size, skip, tensor_lists, scale):
    for source, target in zip(*tensor_lists, strict=True):
        target.copy_(source.float() * scale)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam(chunk_size, skip, tensor_lists, *settings):
    """A fifth list, if there is one, has the fp32 masters of 16-bit weights."""
    for grad, weight, mean, square, *masters in zip(*tensor_lists, strict=True):
        master = masters[0] if masters else weight.float()
        _adamw(master, grad, mean, square, *settings)
        weight.copy_(master)


def multi_tensor_adam_param_remainder(chunk_size, skip, tensor_lists, *settings):
    """A master's bits are those of its bf16 weight, shifted left by 16, plus a signed int16."""
    for grad, weight, mean, square, remainder in zip(*tensor_lists, strict=True):
        bits = weight.float().view(torch.int32) + remainder
        _adamw(bits.view(torch.float32), grad, mean, square, *settings)
        remainder.copy_(bits)  # keeps the low 16 bits, so that a negative one rounds the weight up
        weight.copy_((bits - remainder).view(torch.float32))


def _adamw(master, grad, mean, square, lr, beta1, beta2, eps, step, decoupled, debiased, decay):
    assert decoupled and debiased
    mean.copy_(mean.float().lerp(grad.float(), 1 - beta1))
    square.copy_(square.float().lerp(grad.float().square(), 1 - beta2))
    scale = (square.float() / (1 - beta2**step)).sqrt() + eps
    master.sub_(mean.float() / (1 - beta1**step) / scale + decay * master, alpha=lr)


def rms_norm(layer, inputs):
    return _normalize(layer, inputs, layer.weight)


def layer_norm_linear(layer, inputs, **options):
    assert layer.normalization == "RMSNorm"
    return linear(layer, _normalize(layer, inputs, layer.layer_norm_weight))


def _normalize(layer, inputs, gain):
    assert not layer.zero_centered_gamma
    return functional.rms_norm(inputs, gain.shape, gain, layer.eps)


def linear(layer, inputs, **options):
    from megatron.core import tensor_parallel

    assert not layer.use_bias and not layer.sequence_parallel
    if layer.parallel_mode == "column":
        inputs = tensor_parallel.copy_to_tensor_model_parallel_region(inputs, layer.tp_group)
    outputs = _product(layer, inputs, layer.weight)
    if layer.parallel_mode == "row":
        outputs = tensor_parallel.reduce_from_tensor_model_parallel_region(outputs, layer.tp_group)
    return outputs


def _product(layer, inputs, weight):
    if layer.primary_weights_in_fp8:
        return fp8.product(layer, inputs, weight)
    return functional.linear(inputs, weight)


def grouped_linear(layer, inputs, tokens_per_expert, **options):
    assert not layer.use_bias
    parts = enumerate(inputs.split(list(tokens_per_expert)))
    return torch.cat([_product(layer, part, getattr(layer, f"weight{n}")) for n, part in parts])


def causal_attention(layer, query, key, value, *mask, **options):
    """From [position, batch, head, channel] to [position, batch, head × channel]."""
    assert options["attn_mask_type"] == "causal"
    query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    outputs = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return outputs.permute(2, 0, 1, 3).flatten(2)
