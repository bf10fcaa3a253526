"""Running a rank's share of a batch through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from scale_bema.batches import ContextBatch, RankBatch, StageActivation, StageInput, TensorRankView
from scale_bema.batches.rows import round_up
from scale_bema.engines.megatron.placement import unwrapped
from scale_bema.parallel.layout import Layout


@dataclass(frozen=True)
class Pipeline:
    """This rank's model chunks: one, or several under a virtual pipeline."""

    chunks: Sequence[nn.Module]
    layout: Layout
    micro_batch_size: int
    vocab_size: int
    """Without padding."""
    device: torch.device

    def run(self, batch: RankBatch, loss_tokens: float | None) -> float:
        """Return this rank's part of the summed loss. With `loss_tokens`, also run backward."""
        if not len(batch):
            return 0.0
        if len(self.chunks) > 1:  # the interleaved schedule takes one micro-batch for each stage
            batch = batch.pad_rows(
                round_up(len(batch), self.micro_batch_size * self.layout.pipeline)
            )
        # Stages size their receive buffers once for all micro-batches.
        micros = batch.micro_batches(self.micro_batch_size, self.layout, self.layout.pipeline > 1)
        rank = parallel_state.get_context_parallel_rank()
        mine = [ContextBatch.of(micro, self.layout, rank).to(self.device) for micro in micros]
        results = get_forward_backward_func()(
            forward_step_func=partial(self._forward, loss_tokens or 1.0),
            data_iterator=[iter(mine) for _ in self.chunks],
            model=list(self.chunks),
            num_microbatches=len(mine),
            seq_length=mine[0].seq_len,
            micro_batch_size=self.micro_batch_size,
            forward_only=loss_tokens is None,
        )
        # Only the last stage has results, and all of its tensor ranks have the same.
        if not results or parallel_state.get_tensor_model_parallel_rank():
            return 0.0
        return torch.stack([result["loss_sum"] for result in results]).double().sum().item()

    def _forward(
        self, loss_tokens: float, batches: Iterator[ContextBatch], chunk: nn.Module
    ) -> tuple[Tensor, Callable[[Tensor], Any] | None]:
        batch, model = next(batches), unwrapped(chunk)
        stage = StageInput.of(batch, first=model.pre_process, last=model.post_process)
        # The cross-entropy converts to fp32 by itself.
        options = {"fp32_output": False} if isinstance(chunk.module, Float16Module) else {}
        output = chunk(stage.tokens, stage.position_ids, None, **options)
        if stage.targets is None:
            return StageActivation.of(output, stage, model.config.hidden_size).hidden, None
        view = TensorRankView.of(output, stage, model.vocab_size)
        log_probs = -vocab_parallel_cross_entropy(self._unpadded_logits(view), stage.targets)
        return log_probs, partial(_loss, batch, loss_tokens)

    def _unpadded_logits(self, view: TensorRankView) -> Tensor:
        """Give the vocabulary's padding no probability, so that no layout changes the loss."""
        width = view.logits.shape[-1]
        real = self.vocab_size - parallel_state.get_tensor_model_parallel_rank() * width
        if real >= width:
            return view.logits
        return view.logits.masked_fill(torch.arange(width, device=self.device) >= real, -torch.inf)


def _loss(batch: ContextBatch, loss_tokens: float, log_probs: Tensor) -> tuple[Tensor, int, dict]:
    """Divides by the tokens here and reports 0: Megatron's count cannot hold fractional weights."""
    loss_sum = batch.loss_sum(log_probs)
    return loss_sum / loss_tokens, 0, {"loss_sum": loss_sum.detach()}
