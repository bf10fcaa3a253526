"""What an export takes over from the folder that its model was loaded from."""

import json
import shutil
import warnings

import pytest
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from scale_bema.checkpoint import integrity
from scale_bema.cli.main import main
from scale_bema.errors import ScaleBemaError
from tests.contract.suite import exported
from tests.export.models import EXPERTS, assert_equal, build, fine_tune, publish
from tests.posthoc.folders import average
from tests.provenance.repo import HEX_FAKE, all_bytes, write
from tests.train.runs import flags, refusal, run, write_sums

pytestmark = pytest.mark.slow

VOCABULARY = {"vocab.json": "{}", "merges.txt": "#version: 0.2\n", "tokenizer.model": "pieces"}
VOCABULARY |= {"prophetnet.tokenizer": "words"}
OTHERS = {
    "LICENSE": "terms",
    "LICENSE-MODEL": "more terms",
    "NOTICE.md": "credits",
    "USAGE_POLICY": "rules",
    "ACCEPTABLE_USE_POLICY.txt": "more rules",
    "preprocessor_config.json": '{"size": 3}',
    "chat_template.json": '{"chat_template": "for the processor"}',
}
LEFT_BEHIND = ["README.md", "optimizer.pt", "trainer_state.json", "zero_to_fp32.py", "hf_token.txt"]
LEFT_BEHIND += ["upload.py", "tokenizer_notes.txt", "vocab_build.sh", "license.key", "judge.jinja"]
LEFT_BEHIND += ["notice_board.md", "license_server.txt"]
CODE = {
    "modeling_mine.py": (
        "from transformers import LlamaForCausalLM\nfrom .layers import WIDTH\n"
        "class Mine(LlamaForCausalLM):\n    width = WIDTH\n"
    ),
    "layers.py": "from .sizes import (\n    WIDTH,\n)\n",
    "sizes.py": "WIDTH = 7\n",
    "custom_generate/generate.py": "from .text import TEXT\ndef generate(model): return TEXT\n",
    "custom_generate/text.py": "TEXT = 'own'\n",
}
SAVED = {
    *("config.json", "generation_config.json", "model.safetensors", "scale_bema.json"),
    *("tokenizer.json", "tokenizer_config.json"),
}


def source_in(folder, **settings):
    model = publish(folder, **settings)
    special = json.dumps(AutoTokenizer.from_pretrained(folder).special_tokens_map)
    files = VOCABULARY | OTHERS | {"special_tokens_map.json": special}
    for name, text in (files | dict.fromkeys(LEFT_BEHIND, "{}")).items():
        (folder / name).write_text(text)
    return model, files


def others_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name not in SAVED}


def test_the_sources_files_come_along_unchanged(tmp_path):
    model, files = source_in(tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "source")
    fine_tune(model).export(tmp_path / "out", tokenizer=tokenizer)
    assert others_in(tmp_path / "out") == files
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 258


@pytest.mark.parametrize("adapter", [False, True])
def test_no_config_keeps_a_credential(adapter, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source_in(source)
    added = {"use_auth_token": HEX_FAKE, "hub": {"token": HEX_FAKE}, "bot_token": "Assistant:"}
    for path in source.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | added))
    model = AutoModelForCausalLM.from_pretrained(source)
    if adapter:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
        model.peft_config["default"].loftq_config = {"token": HEX_FAKE}
    bema = fine_tune(model)
    with pytest.raises(ScaleBemaError, match="credential in its vocabulary"):
        bema.export(out, tokenizer=AutoTokenizer.from_pretrained(source))
    bema.export(out)
    assert HEX_FAKE.encode() not in all_bytes(out)
    assert AutoTokenizer.from_pretrained(out).bot_token == "Assistant:"


def test_only_the_code_that_the_model_needs_comes_along(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    source, out = tmp_path / "source", tmp_path / "out"
    model, _ = source_in(source)
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_mine.Mine"}
    write(source, CODE | {"custom_generate/try.py": "", "my_license.txt": HEX_FAKE})
    bema = fine_tune(model)
    for _ in range(2):  # The second replaces an export that has every script.
        with pytest.warns(UserWarning, match="my_license.txt is not exported"):
            bema.export(out)
        assert {str(path.relative_to(out)) for path in out.rglob("*.py")} == CODE.keys()
        shutil.copy(source / "upload.py", out)
    assert not (out / "my_license.txt").exists()
    loaded = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert (loaded.width, loaded.generate()) == (7, "own")

    write(source, {"sizes.py": f"WIDTH = 7\nlogin('{HEX_FAKE}')\n", "my_license.txt": ""})
    with pytest.raises(ScaleBemaError, match=r"sizes\.py .* secret in line 2"):
        bema.export(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_a_model_from_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repo, commit = tmp_path / "hub/models--someone--base", "a" * 40
    _, files = source_in(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fine_tune(AutoModelForCausalLM.from_pretrained("someone/base")).export(tmp_path / "out")
    assert others_in(tmp_path / "out") == files


def test_no_copied_file_undoes_a_change_to_the_tokenizer(tmp_path):
    model, _ = source_in(tmp_path / "source")
    with (tmp_path / "source/tokenizer_config.json").open("r+") as file:
        settings = json.load(file) | {"add_eos_token": False}
        file.seek(0)
        json.dump(settings, file, indent=4)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "source")
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = {"default": "new", "tools": "newer"}
    bema, out = fine_tune(model), tmp_path / "out"
    for _ in range(2):  # the second one meets a subfolder of templates
        bema.export(out, tokenizer=tokenizer)
    loaded = AutoTokenizer.from_pretrained(out)
    assert (loaded.eos_token, loaded.chat_template) == ("<|end|>", tokenizer.chat_template)
    assert json.loads((out / "special_tokens_map.json").read_text())["eos_token"] == "<|end|>"
    assert json.loads((out / "chat_template.json").read_text()) == {"chat_template": "new"}
    assert json.loads((out / "tokenizer_config.json").read_text())["add_eos_token"] is False


def test_another_tokenizer_gets_neither_the_sources_vocabulary_nor_an_earlier_exports(tmp_path):
    model, _ = source_in(tmp_path / "source")
    bema, out = fine_tune(model), tmp_path / "out"
    bema.export(out)
    (out / "LICENSE").write_text("my own")
    other = Tokenizer(models.WordLevel({"yes": 0, "no": 1}, "no"))
    bema.export(out, tokenizer=PreTrainedTokenizerFast(tokenizer_object=other))
    assert others_in(out) == OTHERS | {"LICENSE": "my own"}


def test_a_processors_older_file_gets_its_new_settings(tmp_path):
    model, _ = source_in(tmp_path / "source")
    from transformers import CLIPImageProcessorPil, CLIPProcessor

    image_processor = CLIPImageProcessorPil(size=5)
    processor = CLIPProcessor(image_processor, AutoTokenizer.from_pretrained(tmp_path / "source"))
    fine_tune(model).export(tmp_path / "out", tokenizer=processor)
    found = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
    assert found["size"] == {"shortest_edge": 5}
    assert (tmp_path / "out/merges.txt").exists()


def test_an_average_takes_them_from_its_initial_model(tmp_path):
    model, files = source_in(tmp_path / "source")
    model.save_pretrained(tmp_path / "run/checkpoint-1")
    write(tmp_path / "run/checkpoint-1", {"upload.py": "", "notes/mine.txt": HEX_FAKE})
    with pytest.warns(UserWarning, match="mine.txt is not exported"):
        average(tmp_path / "run", tmp_path / "out", initial=tmp_path / "source")
    assert others_in(tmp_path / "out") == files
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 10000


def test_the_trainer_and_a_checkpoint_without_these_files_give_the_same_folder(tmp_path):
    _, files = source_in(tmp_path / "model", model_type="mixtral", **EXPERTS)
    write_sums(tmp_path / "train.jsonl", 6)
    write_sums(tmp_path / "test.jsonl", 6, start=6)
    folder = tmp_path / "run"
    argv = flags(tmp_path, folder, "--steps", 2, "--bema", "--bema.update_freq", 1)
    run(1, argv)
    assert others_in(folder / "bema") == files
    assert exported(folder / "bema").keys() == exported(tmp_path / "model").keys()

    # Version 1 of the format has only what Transformers 5 saves.
    [stored] = folder.glob("checkpoints/*/model_files")
    manifest, _ = integrity.read_json(stored.parent / "state/manifest.json")
    del manifest["meta"]["file_checksums"]
    integrity.write_json(stored.parent / "state/manifest.json", manifest)
    shutil.rmtree(stored)
    AutoModelForCausalLM.from_pretrained(tmp_path / "model").save_pretrained(stored)
    AutoTokenizer.from_pretrained(tmp_path / "model").save_pretrained(stored)
    (stored / "model.safetensors").unlink()
    write(stored, {"upload.py": "", "tokenizer_notes.txt": ""})  # As version 2 could have.
    assert main(["export", str(folder), "--output_dir", str(tmp_path / "out")]) == 0
    assert others_in(tmp_path / "out") == files
    assert_equal(exported(tmp_path / "out"), exported(folder / "bema"))
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 10**6

    (folder / "bema/evaluations").mkdir()
    assert "already holds evaluations" in refusal(1, [*argv, "--steps", 4])
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000002"]


def test_a_source_without_a_tokenizer_gives_an_export_without_one(tmp_path):
    build().save_pretrained(tmp_path / "source")
    bema = fine_tune(AutoModelForCausalLM.from_pretrained(tmp_path / "source"))
    with warnings.catch_warnings(action="error"):
        bema.export(tmp_path / "export")
    assert not any((tmp_path / "export").glob("tokenizer*"))


@pytest.mark.parametrize("kind", ["whole", "adapter", "merged"])
def test_a_trainers_settings_for_its_evaluations_are_not_shipped(kind, tmp_path):
    model = publish(tmp_path / "source")
    # What ms-swift does before it trains. Both configs get the stop token of its chat template.
    stops = [257, 258]
    model.origin_generation_config = GenerationConfig(do_sample=True, eos_token_id=stops)
    model.generation_config = GenerationConfig(max_new_tokens=64, eos_token_id=stops)
    if kind != "whole":
        model = get_peft_model(model, LoraConfig())
    fine_tune(model).export(tmp_path / "out", merge_adapter=kind == "merged")
    shipped = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (shipped.do_sample, shipped.max_new_tokens, shipped.eos_token_id) == (True, None, stops)
