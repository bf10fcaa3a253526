"""What the tests of sharded checkpoints share."""

import torch

from tests.posthoc.folders import assert_close, command, expected, weights

BEMA = {"update_freq": 2, "lag": 3}
"""For runs that save at every second step."""
PICKLE = "--allow_pickle"


def averaged(inputs, out, *flags):
    """The weights in fp32, and what the command said."""
    settings = (f"--{name}={value}" for name, value in BEMA.items())
    status, said = command(inputs, out, "--dtype=float32", *settings, *flags)
    assert status == 0, said
    return weights(out), said


def assert_bema(result, trajectory, atol=3e-6, **settings):
    """`result` may also have tensors that were not trained."""
    steps = [{key: torch.as_tensor(value) for key, value in step.items()} for step in trajectory]
    wanted = expected(steps, **BEMA | settings)
    assert_close({key: result[key] for key in wanted}, wanted, atol)


def loaded(folder):
    """The model, which must have found exactly its own tensors."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
