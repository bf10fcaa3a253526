"""torch in place of the kernels that quantise weights. The matrix products stay in bf16.

Transformer Engine's own Python still makes the tensors, cuts them into the ranks' slices, reduces
their largest values and moves the delayed scales.
"""

import os

import torch

E4M3, LARGEST = torch.float8_e4m3fn, 448.0


def _cast(values, scale):
    return (values.float() * scale).clamp(-LARGEST, LARGEST).to(E4M3).view(torch.uint8)


def _scale_for(amax):
    return torch.where(amax > 0, LARGEST / amax, 1.0)


def _blocks(start, count, width, block):
    """The row and the column of the scale of each element in a flat slice."""
    index = torch.arange(start, start + count)
    return index // width // block, index % width // block


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    from transformer_engine.pytorch import tensor

    common = {"shape": shape, "dtype": dtype, "fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    data = torch.zeros(shape, dtype=torch.uint8)
    if not hasattr(quantizer, "block_len"):
        return tensor.Float8Tensor(data=data, fp8_scale_inv=torch.ones(1), device="cpu", **common)
    return tensor.Float8BlockwiseQTensor(
        rowwise_data=data,
        rowwise_scale_inv=torch.ones(quantizer.get_scale_shape(shape, False)),
        columnwise_data=None,
        columnwise_scale_inv=None,
        is_2D_scaled=True,
        device="cpu",
        **common,
    )


@torch.no_grad()
def quantize(values, quantizer, out=None, noop=None):
    if out is None:
        out = create_empty_quantized_tensor(quantizer, values.shape, values.dtype, None, False)
    if hasattr(quantizer, "block_len"):
        place = *values.shape, 0, quantizer.block_len
        amax = torch.zeros_like(out._rowwise_scale_inv)
        fp8_block_scaling_compute_partial_amax(values.flatten(), amax, *place)
        scale = _scale_for(amax)
        fp8_block_scaling_partial_cast(values.flatten(), out._rowwise_data.view(-1), scale, *place)
        out._rowwise_scale_inv.copy_(1 / scale)
        return out
    amax = values.float().abs().max()
    if type(quantizer).__name__ == "Float8Quantizer":  # its scale is given
        scale = quantizer.scale
        quantizer.amax.copy_(quantizer.amax.maximum(amax))
    else:
        scale = _scale_for(amax)
    out._data.copy_(_cast(values, scale).view_as(out._data))
    out._scale_inv.copy_(1 / scale)
    return out


def compute_amax(values, amax):
    amax.copy_(values.abs().max())


def multi_tensor_compute_scale_and_scale_inv(chunk_size, skip, tensor_lists, *settings):
    for amax, scale, inverse in zip(*tensor_lists, strict=True):
        inverse.copy_(1 / scale.copy_(_scale_for(amax)))


def fp8_block_scaling_compute_partial_amax(values, amax, height, width, start, block):
    rows, columns = _blocks(start, len(values), width, block)
    amax.view(-1).scatter_reduce_(0, rows * amax.shape[1] + columns, values.float().abs(), "amax")


def fp8_block_scaling_partial_cast(values, out, scale, height, width, start, block, dtype=None):
    out.copy_(_cast(values, scale[_blocks(start, len(values), width, block)]))


def fp8_transpose(data, dtype, out=None):
    return data.T.contiguous() if out is None else out.copy_(data.T)


def fused_multi_row_padding(rows, out, counts, new_counts):
    """Each expert's tokens are padded to a multiple of 16."""
    for source, target in zip(rows.split(counts), out.zero_().split(new_counts), strict=True):
        target[: len(source)] = source[: len(target)]


fused_multi_row_unpadding = fused_multi_row_padding


class _Product(torch.autograd.Function):
    """As on an H100, the backward pass reads the weight's transposed copy."""

    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs)
        context.weight = weight
        return inputs @ weight.dequantize().T

    @staticmethod
    def backward(context, gradient):
        weight, [inputs] = context.weight, context.saved_tensors
        weight.update_usage(columnwise_usage=True)  # makes one if there is none
        if hasattr(weight, "_transpose"):
            scale, transposed = weight._scale_inv, weight._transpose
        else:
            place = _blocks(0, weight.numel(), weight.shape[0], weight._quantizer.block_len)
            transposed = weight._columnwise_data
            scale = weight._columnwise_scale_inv[place].view_as(transposed)
        values = (transposed.view(E4M3).float() * scale).to(gradient.dtype)
        return gradient @ values.T, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)


def product(layer, inputs, weight):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    layer.init_fp8_metadata(getattr(layer, "num_gemms", 1))
    if layer.fp8_meta["recipe"].delayed():
        FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)
    return _Product.apply(inputs, weight)


def allow_without_a_gpu():
    from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
    from megatron.core.distributed import param_and_grad_buffer
    from transformer_engine.pytorch import QuantizedTensor, quantization

    gather = param_and_grad_buffer.dist_all_gather_func

    def gather_bytes_alone(whole, own, group, async_op):
        """gloo garbles a coalesced gather of two dtypes."""
        gather(whole, own, group, async_op and whole.is_floating_point())

    def dequantised(planner, item, value):
        """Megatron does this only for tensors on a GPU."""
        return value.dequantize() if isinstance(value, QuantizedTensor) else value

    param_and_grad_buffer.dist_all_gather_func = gather_bytes_alone
    MCoreSavePlanner.transform_object = dequantised
    os.environ["NVTE_UNFUSED_FP8_UPDATE"] = "1"
    os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"  # to resume delayed scales
    quantization._FP8_SUPPORT = quantization._FP8_BLOCK_SCALING_SUPPORT = True, ""
    quantization.get_device_compute_capability = lambda: (9, 0)  # an H100
