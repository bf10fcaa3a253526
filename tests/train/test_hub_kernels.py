"""No compiled kernel comes from the Hub unless the user has asked for it."""

import json
import shutil

import pytest

from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs

pytestmark = pytest.mark.slow

REPO = "kernels-community/flash-attn2"


def _watch(argv):
    """The launch's result, the kernels that it looked for, and whether it replaced layers."""
    import huggingface_hub.constants
    from transformers.integrations import hub_kernels

    from scale_bema.train.backends.deepspeed.backend import DeepSpeedBackend

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    asked, replaced = set(), set()
    fetch, step = hub_kernels.get_kernel_hub, DeepSpeedBackend.train_step

    def watched_fetch(repo, *args, **kwargs):
        asked.add(repo)
        return fetch(repo, *args, **kwargs)

    def train_step(backend, *args):
        replaced.add(backend.adapter.exported_model.use_kernels)
        return step(backend, *args)

    hub_kernels.get_kernel_hub, DeepSpeedBackend.train_step = watched_fetch, train_step
    return runs.launch(argv), asked, replaced


def watch(inputs, folder, *more):
    return on_ranks(1, _watch, runs.flags(inputs, folder / "run", "--steps", 1, *more))[0]


@pytest.mark.parametrize("opted_in", [False, True])
def test_layers_are_replaced_only_on_request(opted_in, inputs, tmp_path):
    assert watch(inputs, tmp_path, "--use_kernels", opted_in)[1:] == (set(), {opted_in})


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (["flash_attention_2"], set()),
        (["flash_attention_2", "--use_kernels"], {REPO}),
        ([f"{REPO}@main"], {REPO}),
    ],
)
def test_attention_comes_from_the_hub_only_on_request(more, expected, inputs, tmp_path):
    error, asked, _ = watch(inputs, tmp_path, "--attn_implementation", *more)
    assert asked == expected
    assert str(error).startswith("Cannot load the model with attn_implementation")


def test_a_models_own_config_cannot_ask_for_a_kernel(inputs, tmp_path):
    config = shutil.copytree(inputs / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": REPO}))
    error, asked, _ = watch(inputs, tmp_path, "--model", config.parent)
    assert not asked and REPO in str(error) and "--use_kernels" in str(error)
