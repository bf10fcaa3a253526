import pytest
import torch

from scale_bema.train.backends import log_probs

VOCAB = 50


@pytest.mark.parametrize("seed", range(6))
def test_chunks_give_the_gradients_of_whole_logits_and_keep_only_one(seed, monkeypatch):
    monkeypatch.setattr(log_probs, "CPU_LOGITS", 4 * VOCAB)
    torch.manual_seed(seed)
    hidden, head = torch.randn(3, 9, 5, requires_grad=True), torch.randn(VOCAB, 5).requires_grad_()
    targets, weights = (
        torch.randint(VOCAB, (3, 9)),
        (torch.rand(3, 9) < seed / 5) * torch.rand(3, 9),
    )
    scored, kept = [], []

    def score(rows, ids):
        scored.append(len(rows))
        return (rows @ head.T).log_softmax(-1).gather(1, ids[:, None])[:, 0]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        positions = log_probs.loss_positions(weights)
        ours = log_probs.chunked_log_probs(score, hidden, targets, positions, VOCAB)
    assert sum(scored) == max(1, weights.count_nonzero()) and max(scored) <= 4
    logits = {t.data_ptr(): len(t) for t in kept if t.shape[1:] == (VOCAB,) and len(t) != 5}
    assert sum(logits.values()) <= 4

    whole = (hidden @ head.T).log_softmax(-1).gather(2, targets[..., None])[..., 0]
    losses = [(values * weights).sum() for values in (ours, whole)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (hidden, head)) for loss in losses))
