"""Left-padded prompts and generated rows, against lists, a real `generate` and two real ranks."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from scale_bema.batches import Example, GeneratedBatch, GlobalBatch, PromptBatch, RLBatch
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from tests.batches.strategies import unpadded
from tests.ranks import run_ranks

PRELOAD = "tests.integrations.transformers.preload"
EOS = [1, 2]
PROMPTS = [[3, 4, 5, 6], [1], [7, 0, 1]]


@pytest.mark.parametrize("seed", range(20))
def test_both_directions_match_lists(seed):
    rng = random.Random(seed)
    pad, repeats = rng.choice([0, EOS[0]]), rng.randint(1, 3)
    # Prompts hold EOS and pad ids, as a conversation's do. A response ends with EOS or without.
    prompts = [rng.choices(range(6), k=rng.randint(1, 5)) for _ in range(rng.randint(1, 4))]
    each = [prompt for prompt in prompts for _ in range(repeats)]
    responses = [
        [*rng.choices([0, 3, 4], k=rng.randint(0, 4)), rng.choice([*EOS, 5])] for _ in each
    ]
    new = max(map(len, responses))
    if pad in EOS:  # only a full row can do without an EOS then
        responses = [r if r[-1] in EOS or len(r) == new else [*r, pad] for r in responses]
    width = max(map(len, prompts))

    def laid_out(left, right, fill):
        pairs = zip(left, right, strict=True)
        return [[fill] * (width - len(p)) + p + r + [fill] * (new - len(r)) for p, r in pairs]

    sequences = laid_out(each, responses, pad)
    mask = laid_out([[1] * len(p) for p in each], [[1] * len(r) for r in responses], 0)
    left = PromptBatch.collate(prompts, pad)
    assert left.input_ids.tolist() == [row[:width] for row in sequences[::repeats]]
    assert left.attention_mask.tolist() == [row[:width] for row in mask[::repeats]]

    scores = torch.tensor([[t / 2 for t in r] + [-torch.inf] * (new - len(r)) for r in responses])
    batch = RLBatch.from_generation(
        left,
        torch.tensor(sequences),
        eos_id=EOS,
        rollout_log_probs=scores,
        expert_indices=torch.tensor(sequences)[..., None, None] + 1,
        values=responses,
    )
    rows = [(p + r, len(p), [1.0] * len(r)) for p, r in zip(each, responses, strict=True)]
    assert unpadded(batch) == rows
    assert batch.values.tolist() == [r + [0] * (new - len(r)) for r in responses]
    assert torch.equal(batch.rollout_log_probs, batch.values / 2)
    assert torch.equal(batch.expert_indices[..., 0, 0], (batch.tokens + 1) * batch.attention_mask)

    back = GeneratedBatch.of(batch)
    assert (back.sequences.tolist(), back.attention_mask.tolist()) == (sequences, mask)
    assert PromptBatch.of(batch).input_ids.tolist() == [row[:width] for row in sequences]


def test_masks_keep_inner_eos_tokens_weights_and_filler_rows():
    examples = [Example([3, 1, 4, 1, 0], 1, [1, 0, 0.5, 1]), Example([5, 6, 7, 8], 3)]
    batch = GlobalBatch.collate(examples, 0).pad_rows(3)
    masks = {"response_mask": batch.response_mask.bool(), "loss_mask": batch.loss_mask}
    sequences = GeneratedBatch.of(batch).sequences
    again = GlobalBatch.from_generation(PromptBatch.of(batch), sequences, **masks)
    assert unpadded(again) == [([3, 1, 4, 1, 0], 1, [1, 0, 0.5, 1]), ([5, 6, 7, 8], 3, [1])]
    assert again.is_filler.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("sequences", "arguments", "message"),
    [
        ([[0, 3, 7], [4, 5, 7]], {}, "either eos_id or response_mask"),
        ([[0, 3], [4, 5]], {"eos_id": 1}, "followed by a response"),
        ([[0, 3, 7]] * 3, {"eos_id": 1}, "the 2 prompts of width 2, each equally often"),
        ([[0, 3, 7], [4, 5, 7]] * 2, {"eos_id": 1}, "row 1 does not start with its prompt"),
        ([[0.0, 3, 7], [4, 5, 7]], {"eos_id": 1}, "expected dtype int64"),
        ([[0, 3, 7], [4, 5, 7]], {"response_mask": torch.ones(2, 3)}, "response_len=1"),
        ([[0, 3, 7], [4, 5, 7]], {"eos_id": 1, "kl": torch.ones(2, 3)}, "RLBatch.kl: expected sh"),
    ],
)
def test_sequences_that_do_not_fit_their_prompts_are_refused(sequences, arguments, message):
    prompts = PromptBatch.collate([[3], [4, 5]], 0)
    with pytest.raises(InputError, match=message):
        RLBatch.from_generation(prompts, torch.tensor(sequences), **arguments)


def test_right_padded_and_empty_prompts_are_refused():
    with pytest.raises(InputError, match=r'row 0 .* padding_side="left"'):
        PromptBatch(torch.tensor([[3, 0]]), torch.tensor([[1, 0]]), 0)
    with pytest.raises(InputError, match="Prompt 1 has no tokens"):
        PromptBatch.collate([[3], []], 0)


def _policy():
    from transformers import GPT2Config, GPT2LMHeadModel

    # Learned positions, so that a row in the wrong columns gets other log-probs.
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    config.bos_token_id = config.eos_token_id = EOS[0]
    return GPT2LMHeadModel(config).eval()


def _log_probs(model, micro):
    logits = model(micro.tokens).logits
    return micro.score(logits.log_softmax(-1).gather(2, micro.targets[..., None])[..., 0]).log_probs


def _roll_out(model):
    prompts = PromptBatch.collate(PROMPTS, pad_id=EOS[0])
    output = model.generate(
        prompts.input_ids,
        attention_mask=prompts.attention_mask,
        **{"do_sample": True, "top_k": 0, "max_new_tokens": 6, "num_return_sequences": 3},
        **{"eos_token_id": EOS, "pad_token_id": prompts.pad_id},
        **{"return_dict_in_generate": True, "output_scores": True},
    )
    scores = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    batch = RLBatch.from_generation(
        prompts, output.sequences, eos_id=EOS, rollout_log_probs=scores, uids=list(range(9))
    )
    return replace(batch, advantages=torch.randn(scores.shape) * batch.loss_mask)


def _policy_gradient_step():
    """Rank 0 generates and sends out the shares. The other has never seen a share's class."""
    model, layout, mine = _policy(), Layout(2), [None]
    batch = _roll_out(model) if dist.get_rank() == 0 else None
    shares = batch and [(batch.share(layout, rank, 2), batch.loss_tokens) for rank in range(2)]
    dist.scatter_object_list(mine, shares)
    (share, loss_tokens), scored = mine[0], []
    for micro in share.micro_batches(2, layout):
        log_probs = _log_probs(model, micro)
        ratio = (log_probs - micro.rollout_log_probs).exp()
        (-(ratio * micro.advantages * micro.loss_mask).sum() / loss_tokens).backward()
        scored.append(replace(micro, old_log_probs=log_probs.detach()))
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    dist.all_reduce(gradient)
    if batch is None:
        return scored
    left = GeneratedBatch.of(batch)
    logits = model(
        left.sequences, attention_mask=left.attention_mask, position_ids=left.position_ids
    ).logits[:, left.prompt_width - 1 : -1]
    in_place = logits.log_softmax(-1).gather(2, left.sequences[:, left.prompt_width :, None])

    model.zero_grad()
    rows = unpadded(batch)
    for (tokens, start, _), advantages in zip(rows, batch.advantages.tolist(), strict=True):
        log_probs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        terms = [
            log_probs[i - 1, tokens[i]] * advantages[i - start] for i in range(start, len(tokens))
        ]
        (-sum(terms) / sum(len(row[2]) for row in rows)).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    return scored, batch, in_place[..., 0].detach(), gradient, expected


@pytest.mark.slow
def test_real_rollouts_give_a_plain_loops_gradient_on_two_ranks():
    first, second = run_ranks(2, _policy_gradient_step, preload=PRELOAD)
    scored, batch, in_generation_layout, gradient, expected = first
    rows = unpadded(batch)
    assert [tokens[:start] for tokens, start, _ in rows] == [p for p in PROMPTS for _ in range(3)]
    assert len({len(weights) for *_, weights in rows}) > 2, "responses are meant to be uneven"
    for tokens, start, weights in rows:
        assert not set(tokens[start:-1]) & set(EOS) and (tokens[-1] in EOS or len(weights) == 6)
    assert expected.norm() > 0.1
    torch.testing.assert_close(gradient, expected)
    torch.testing.assert_close(in_generation_layout * batch.loss_mask, batch.rollout_log_probs)

    gathered = RLBatch.concatenate(scored + second)
    in_order = gathered[[gathered.uids.index(uid) for uid in batch.uids]]
    assert unpadded(in_order) == rows
    torch.testing.assert_close(in_order.old_log_probs, batch.rollout_log_probs)
