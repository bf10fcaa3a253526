"""A run's tokenizer and config in its export, and the same from its checkpoint's `args`."""

import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from sentencepiece import SentencePieceTrainer
from transformers import AutoConfig, AutoTokenizer

from scale_bema.errors import InputError
from scale_bema.export.megatron_tokenizer import SentencePieceFiles
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import runs
from tests.posthoc.folders import as_the_last_release_saved, assert_exports
from tests.posthoc.sharded import PICKLE

pytestmark = [pytest.mark.slow, runs.needs_entry]

TEXTS = [*topics["types"].split("\n\n")[:200], "", "  naïve\t你好 🙂 "]
PIECES = 400
LLAMAS_OPTIONS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
MODELS = {
    "mistral": "--window-size 3,0 --use-rope-scaling --rope-scaling-factor 4 --kv-channels 16"
    " --tokenizer-type Llama2Tokenizer --tokenizer-model {}",
    "qwen3_moe": "--num-experts 4 --moe-layer-freq 2 --qk-layernorm --position-embedding-type yarn"
    " --rotary-scaling-factor 4 --untie-embeddings-and-output-weights --vocab-size 35",
}
ON_GPUS = {"apply_rope_fusion": True, "moe_permute_fusion": True, "context_parallel_size": 2}
UNFIT = {
    "biases": {"add_qkv_bias": True},
    "dense layers": {"qk_layernorm": False},
    "sigmoid": {"moe_router_score_function": "sigmoid"},
    "position_embedding_type": {"position_embedding_type": "learned_absolute"},
    "rotary frequencies": {
        "position_embedding_type": "rope",
        "use_rope_scaling": True,
        "rotary_seq_len_interpolation_factor": 2,
        "kv_channels": 16,
    },
    "spec": {"spec": ["their_module", "their_spec"]},
}


def train_tokenizer(file, **options):
    with file.open("wb") as writer:
        SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=writer, vocab_size=PIECES, **options
        )
    return file


def _entry_with_ids(folder, flags):
    from megatron.training import global_vars

    runs.entry(folder, flags)
    own = global_vars.get_tokenizer()
    return [own.tokenize(text) for text in TEXTS] if own.vocab_size == PIECES else None


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """The runs' folder, and the ids of Megatron's SentencePiece tokenizer, whose file is gone."""
    folder = tmp_path_factory.mktemp("trained")
    file = train_tokenizer(folder / "own.model", **LLAMAS_OPTIONS)
    common = f"{data} {runs.BEMA} --exit-interval 1"
    ids = {
        kind: launch(1, _entry_with_ids, folder / kind, f"{common} {flags.format(file)}")[0]
        for kind, flags in MODELS.items()
    }
    file.unlink()
    return folder, ids["mistral"]


def test_a_sentencepiece_runs_export_gives_megatrons_ids(trained):
    run = trained[0] / "mistral"
    tokenizer = AutoTokenizer.from_pretrained(run / "bema")
    assert [tokenizer.encode(text) for text in TEXTS] == trained[1]
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id) == (PIECES, 1, 2)
    saved = run / "iter_0000001/tokenizer/tokenizer.model"
    assert (run / "bema/tokenizer.model").read_bytes() == saved.read_bytes()


def test_a_tokenizer_that_would_give_other_ids_is_refused(tmp_path):
    file = train_tokenizer(tmp_path / "unigram.model")
    SentencePieceFiles(file, Namespace(), AutoConfig.for_model("qwen3"))
    for source, args, kind, cause in [
        (file, Namespace(), "qwen2", "Qwen2Tokenizer that gives other ids"),
        (file, Namespace(tokenizer_sentencepiece_legacy=True), "llama", "no match"),
        (Path(__file__), Namespace(), "llama", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=cause):
            SentencePieceFiles(source, args, AutoConfig.for_model(kind))


def _export_each(folder):
    for kind in MODELS:
        assert_exports(folder / kind, folder / kind / "bema", PICKLE)
        # In mid-run there is no bema/ whose config could be found.
        running = shutil.copytree(
            folder / kind / "iter_0000001", folder / f"{kind}-on/iter_0000001"
        )
        with as_the_last_release_saved():
            assert_exports(running, folder / kind / "bema", PICKLE)


def test_the_export_command_needs_no_model_flags(trained):
    launch(1, _export_each, trained[0])


def _derive_configs(folder):
    from megatron.core.dist_checkpointing import load_common_state_dict

    from scale_bema.engines.megatron.hf_config import config_from_args

    current_device, saved = torch.cuda.current_device, {}
    for kind in MODELS:
        checkpoint = folder / kind / "iter_0000001"
        saved[kind] = load_common_state_dict(str(checkpoint))["args"]
        config = config_from_args(Namespace(**vars(saved[kind]) | ON_GPUS), checkpoint)
        config.save_pretrained(folder / f"{kind}-derived")
    without_tokenizer = config_from_args(saved["mistral"])
    assert (without_tokenizer.vocab_size, without_tokenizer.eos_token_id) == (PIECES, None)
    for cause, changes in UNFIT.items():
        with pytest.raises(InputError, match=cause):
            config_from_args(Namespace(**vars(saved["qwen3_moe"]) | changes))
    assert torch.cuda.current_device is current_device and not torch.distributed.is_initialized()


def test_the_saved_args_give_the_exports_config_in_a_plain_process(trained):
    folder = trained[0]
    subprocess.run([sys.executable, "-m", __name__, folder], check=True)
    for kind in MODELS:
        exported, derived = (
            AutoConfig.from_pretrained(each, dtype="float32").to_diff_dict()
            for each in (folder / kind / "bema", folder / f"{kind}-derived")
        )
        assert derived == exported and derived["model_type"] == kind


if __name__ == "__main__":
    _derive_configs(Path(sys.argv[1]))
