from hypothesis import strategies as st

from scale_bema.batches import Example
from scale_bema.parallel.layout import Layout

VOCAB, PAD = 11, 10


@st.composite
def example(draw):
    tokens = draw(st.lists(st.integers(0, VOCAB - 1), min_size=2, max_size=14))
    prompt_len = draw(st.integers(1, len(tokens) - 1))
    weights = [draw(st.sampled_from([0.0, 0.5, 1.0])) for _ in tokens[prompt_len:]]
    return Example(tokens, prompt_len, weights)


@st.composite
def layouts(draw):
    data, tensor, context = (draw(st.integers(1, most)) for most in (4, 3, 2))
    return Layout(data * tensor * context, tensor, 1, context, draw(st.booleans()))


examples = st.lists(example(), min_size=1, max_size=10)


def unpadded(batch):
    """Each real row as (tokens, prompt_len, weights), read with no help from the classes."""
    rows = []
    for tokens, attended, prompt_len, response, weights in zip(
        batch.tokens.tolist(),
        batch.attention_mask.tolist(),
        batch.prompt_len.tolist(),
        batch.response_mask.tolist(),
        batch.loss_mask.tolist(),
        strict=True,
    ):
        if any(response):
            rows.append((tokens[: sum(attended)], prompt_len, weights[: sum(response)]))
    return rows


def as_rows(items):
    return [(item.tokens, item.prompt_len, item.loss_mask) for item in items]
