"""Running a rank's share of a batch through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from scale_bema.batches import (
    ContextBatch,
    LogitChunk,
    MicroBatch,
    PackedBatch,
    PackedContextBatch,
    PackedStageInput,
    StageActivation,
    StageInput,
)
from scale_bema.engines.megatron.placement import unwrapped
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.batching import MicroBatches
from scale_bema.train.backends.log_probs import chunked_log_probs, loss_positions, replaced_forward


class _Part(NamedTuple):
    """This context rank's part of a micro-batch, on the device."""

    batch: ContextBatch
    loss_positions: Tensor
    lengths: list[int] | None
    """A packed row's example lengths, kept on the host so that no layer waits for the device."""


@dataclass(frozen=True)
class Pipeline:
    """This rank's model chunks: one, or several under a virtual pipeline."""

    chunks: Sequence[nn.Module]
    layout: Layout
    vocab_size: int
    """The real vocabulary, without Megatron's padding."""
    device: torch.device

    def run(self, batch: MicroBatches, loss_tokens: float | None) -> float:
        """Return this rank's part of the summed loss. With `loss_tokens`, also run backward."""
        mine = [self._local_part(micro) for micro in batch]
        # Only if widths differ, since stages then exchange shapes, which waits for the device.
        config = unwrapped(self.chunks[0]).config
        config.variable_seq_lengths = len({micro.seq_len for micro in batch}) > 1
        results = get_forward_backward_func()(
            forward_step_func=partial(self._forward, loss_tokens or 1.0),
            data_iterator=[iter(mine) for _ in self.chunks],
            model=list(self.chunks),
            num_microbatches=len(mine),
            seq_length=batch[0].seq_len,
            micro_batch_size=len(batch[0].tokens),
            forward_only=loss_tokens is None,
        )
        # Only the last stage has results, and all of its tensor ranks have the same.
        if not results or parallel_state.get_tensor_model_parallel_rank():
            return 0.0
        return torch.stack([result["loss_sum"] for result in results]).double().sum().item()

    def _local_part(self, micro: MicroBatch | PackedBatch) -> _Part:
        kind: Any = PackedContextBatch if isinstance(micro, PackedBatch) else ContextBatch
        part = kind.of(micro, self.layout, parallel_state.get_context_parallel_rank())
        lengths = micro.cu_seqlens.diff().tolist() if isinstance(micro, PackedBatch) else None
        positions = loss_positions(part.loss_weights).to(self.device)
        return _Part(part.to(self.device), positions, lengths)

    def _forward(
        self, loss_tokens: float, parts: Iterator[_Part], chunk: nn.Module
    ) -> tuple[Tensor, Callable[[Tensor], Any] | None]:
        (batch, positions, lengths), model = next(parts), unwrapped(chunk)
        kind: Any = PackedStageInput if isinstance(batch, PackedContextBatch) else StageInput
        stage = kind.of(batch, first=model.pre_process, last=model.post_process)
        options: dict[str, Any] = {"packed_seq_params": _packed_seq_params(stage, lengths)}
        if isinstance(chunk.module, Float16Module):
            options["fp32_output"] = False
        if stage.targets is None:
            output = chunk(stage.tokens, stage.position_ids, None, **options)
            return StageActivation.of(output, stage, model.config.hidden_size).hidden, None
        # Replace only the output layer's forward: its hooks must still wait for the weight gather.
        head = partial(self._log_probs, model.output_layer, stage.targets, positions)
        with replaced_forward(model.output_layer, head):
            log_probs = chunk(stage.tokens, stage.position_ids, None, **options)[..., 0]
        return log_probs, partial(_loss, batch, loss_tokens)

    def _log_probs(
        self,
        layer: Any,
        targets: Tensor,
        positions: Tensor,
        own_forward: Any,
        hidden: Tensor,
        weight: Tensor | None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """The output layer's forward. Returns log-probs as [positions, batch, 1], and no bias."""
        if self.layout.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = layer.weight if weight is None else weight  # given if tied to the embedding
        score, hidden = partial(self._score, weight), hidden.transpose(0, 1)
        return chunked_log_probs(score, hidden, targets, positions, len(weight)).T[..., None], None

    def _score(self, weight: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        chunk = LogitChunk(F.linear(hidden, weight), targets)
        # The vocabulary's padding gets no probability, so that no layout changes the loss.
        real = self.vocab_size - parallel_state.get_tensor_model_parallel_rank() * len(weight)
        logits = chunk.logits
        if real < len(weight):
            padding = torch.arange(len(weight), device=self.device) >= real
            logits = logits.masked_fill(padding, -torch.inf)
        return -tensor_parallel.vocab_parallel_cross_entropy(logits, chunk.targets)


def _packed_seq_params(stage: StageInput, lengths: list[int] | None) -> PackedSeqParams | None:
    if not isinstance(stage, PackedStageInput):
        return None
    bounds, longest = stage.cu_seqlens, stage.max_seqlen
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        cu_seqlens_q_padded=bounds,
        cu_seqlens_kv_padded=bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )
    params.lengths = lengths  # read by `model.CausalAttention`
    return params


def _loss(batch: ContextBatch, loss_tokens: float, log_probs: Tensor) -> tuple[Tensor, int, dict]:
    """Divide here and report 0 tokens: Megatron's count cannot hold fractional loss weights."""
    loss_sum = batch.loss_sum(log_probs)
    return loss_sum / loss_tokens, 0, {"loss_sum": loss_sum.detach()}
