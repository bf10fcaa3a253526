import argparse
import dataclasses
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.provenance import redact
from tests.provenance.repo import (
    HEX_FAKE,
    HF_FAKE,
    PEM_FAKE,
    all_bytes,
    commit,
    git,
    manifest,
    snap,
    tree,
    write,
)

SECRET_NAMES = [
    *("token", "hf_token", "hub_token", "HF_TOKEN", "use_auth_token", "accessToken"),
    *("api_key", "wandb.api_key", "WANDB_API_KEY", "apiKey", "AWS_SECRET_ACCESS_KEY"),
    *("password", "PGPASSWORD", "client_secret", "Authorization", "MY_SERVICE_TOKEN"),
]
PLAIN_NAMES = [
    *("prompt_key", "data.prompt_key", "response_key", "key", "sort_key", "monkey", "api_base"),
    *("max_tokens", "tokenizer", "tokenizer_name", "eos_token", "pad_token_id", "token_file"),
    *("image_token", "tokens_per_second", "author", "secret_path"),
]


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_secret_names(name):
    assert redact({"outer": [{name: "abc"}]}) == {"outer": [{name: "REDACTED"}]}
    assert redact([f"--{name}", "abc", "next"]) == [f"--{name}", "REDACTED", "next"]
    assert redact([f"--{name}=abc", f"{name}=abc"]) == [f"--{name}=REDACTED", f"{name}=REDACTED"]


@pytest.mark.parametrize("name", PLAIN_NAMES)
def test_plain_names(name):
    untouched = {name: "text_v2", "args": [f"--{name}", "text_v2", f"{name}=text_v2"]}
    assert redact(untouched) == untouched


def test_a_section_names_the_key_in_it():
    config = {"wandb": {"key": "abc", "project": "p"}, "data": {"key": "text"}, "api": {"url": "u"}}
    assert redact(config) == config | {"wandb": {"key": "REDACTED", "project": "p"}}


def test_what_is_no_value_stays():
    config = {"token": None, "use_auth_token": True, "sink_token": "<|s|>", "api_key": "${env:K}"}
    assert redact(config) == config
    assert redact(["--token", "--steps", "3"]) == ["--token", "--steps", "3"]


@pytest.mark.parametrize(
    "template",
    [
        "https://user:{}@example.invalid/repo.git",
        "https://{}@example.invalid/repo.git",
        "https://example.invalid/data?x=1&access_token={}",
        "Authorization: Bearer {}",
        '{{"lr": 1, "api_key": "{}"}}',
        "export A=1; WANDB_API_KEY={} python train.py",
        "python train.py --hf-token {} --lr 1",
        "--env=WANDB_API_KEY={}",
        "wandb login {}",
        "${{WANDB_API_KEY:-{}}}",
        'os.environ.setdefault("WANDB_API_KEY", "{}")',
    ],
)
def test_secrets_inside_a_string(template):
    assert redact(template.format(HEX_FAKE)) == template.format("REDACTED")


def test_a_known_form_under_any_name():
    assert redact(f"-{HF_FAKE}") == "-REDACTED"  # As a removed line of a diff.
    assert redact({"note": f"use {HF_FAKE}.", "pem": PEM_FAKE}) == {
        "note": "use REDACTED.",
        "pem": "REDACTED",
    }


def test_other_types_become_jsons():
    @dataclasses.dataclass
    class Config:
        folder: Path
        args: argparse.Namespace

    config = Config(Path("a/b"), argparse.Namespace(token="abc", betas=(0.9, 0.95)))
    assert redact(config) == {"folder": "a/b", "args": {"token": "REDACTED", "betas": [0.9, 0.95]}}
    assert config.args.token == "abc"


@pytest.mark.slow
@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=8),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(PLAIN_NAMES), inner, max_size=3)
        ),
        max_leaves=8,
    ),
    st.sampled_from(SECRET_NAMES),
)
def test_only_the_secret_changes(config, name):
    result = redact({"config": config, name: [HEX_FAKE]})
    assert json.dumps(result) == json.dumps({"config": config, name: ["REDACTED"]})


def test_no_secret_reaches_any_file_of_a_snapshot(repo, out):
    old, new = HEX_FAKE[::-1], HEX_FAKE
    names = [".env", "deploy/prod.env", ".env.local", "id_rsa", "a.pem", "secrets.yaml", ".netrc"]
    commit(repo, dict.fromkeys([*names, "gone.key", ".aws/config"], old))
    commit(repo, {"old.yaml": f"api_key: {old}\n", "old_cert": PEM_FAKE, "was.txt": PEM_FAKE})
    git(repo, "checkout", "--quiet", "-b", "feature")
    git(repo, "rm", "--quiet", "gone.key", "old_cert")
    commit(repo, {"configs/a.yaml": f"wandb:\n  api_key: {old}\n"})
    git(repo, "remote", "add", "origin", f"https://me:{new}@example.invalid/x.git")
    write(repo, dict.fromkeys([*names, "credentials.json", "hf_token.txt"], new))
    edits = {
        "old.yaml": "lr: 1\n",
        "was.txt": "moved away\n",
        "configs/a.yaml": f'wandb:\n  api_key: "{new}"  # ours\n',
        "job.sh": f"export HF_TOKEN={HF_FAKE}\nexport WANDB_API_KEY={new}\nwandb login {new}\n",
        "train.py": f'os.environ["WANDB_API_KEY"] = "{new}"\nlogin("{HF_FAKE}")\n',
        "account.json": json.dumps({"private_key": PEM_FAKE}),
    }
    snapshot = snap(
        write(repo, edits),
        out,
        command=["train.py", "--hf_token", new],
        run_config={"wandb": {"api_key": new}},
    )

    everything = all_bytes(snapshot.path).decode()
    assert not [secret for secret in (old, new, HF_FAKE, "QUJD") if secret in everything]
    assert tree(snapshot.path)["configs/a.yaml"] == b'wandb:\n  api_key: "REDACTED"  # ours\n'
    redacted = ["configs/a.yaml", "deploy/prod.env", "job.sh", "train.py"]
    assert manifest(snapshot)["redacted"] == redacted
    assert manifest(snapshot)["skipped"][".env"] == "secret"
    assert {"path": "account.json", "line": 1, "rule": "private-key"} in manifest(snapshot)[
        "secrets"
    ]
    assert snap(snapshot.path, out) == snapshot


def test_secrets_in_notebooks_notes_and_scripts_and_in_their_diffs(repo, out):
    cells = [
        'os.environ["WANDB_API_KEY"] = "KEY"\n',
        'os.environ.setdefault("WANDB_API_KEY", "KEY")\n',
        'login(token="KEY")\n',
        "%env WANDB_API_KEY KEY\n",
    ]
    files = {
        "look.ipynb": json.dumps({"cells": [{"source": cells}]}, indent=1),
        "NOTES.md": "Run `WANDB_API_KEY=KEY python train.py`.\n",
        "submit": "#!/bin/bash\nexport PGPASSWORD=KEY\n",
        "Dockerfile": "ENV WANDB_API_KEY KEY\n",
        "start.py": 'os.system("WANDB_API_KEY=KEY python train.py")\n',
        "run.sh": 'train --logger "{\\"api_key\\": \\"KEY\\"}"\n',
        "sft.yaml": "wandb:\n  a: 1\n  b: 1\n  c: 1\n  d: 1\n  key: KEY\n",
    }

    def filled(secret):
        return {name: re.sub(r"\bKEY\b", secret, text) for name, text in files.items()}

    commit(repo, filled(HEX_FAKE[::-1]))
    snapshot = snap(write(repo, filled(HEX_FAKE)), out)
    assert {name: (snapshot.path / name).read_text() for name in files} == filled("REDACTED")
    everything = all_bytes(snapshot.path).decode()
    assert HEX_FAKE not in everything and HEX_FAKE[::-1] not in everything


def test_ordinary_training_code_is_copied_byte_for_byte(repo, out):
    files = {
        "auth.py": (
            'token = os.environ["HF_TOKEN"]\napi_key = read_key_v2(path)\nPASSWORD = "password"\n'
            'pad_token = "<|reserved_special_token_250|>"\nlogin(token=args.hf_token_2)\n'
            'if line.startswith("-----BEGIN PRIVATE KEY-----"):\n'
            '    url = f"https://{user}:{password}@{host}"\n'
        ),
        "run.sh": 'export HF_TOKEN=$(cat ~/.token)\nx --api-key "$KEY"\nTOKEN="${TOKEN:-}"\n',
        "sft.yaml": (
            "prompt_key: question_v2\neos_token: endoftext\nhub_token: ${oc.env:HF_TOKEN}\n"
            "data: github://org:repo@v1/a.jsonl\nimage: docker://ubuntu:24.04@sha256:0f1e\n"
            "token: null\nprivate_key: /etc/keys/a\nmax_tokens: 40960000\n"
            "weight_per_token: 0.00000125\nrouter_token: 1.25e-0006\n"
        ),
        "convert.py": (
            'hf_key = "model.layers.0.mlp.fc1.weight"\n'
            "api_key = read_the_key_from_the_vault_of_version_2\n"
        ),
        "names.yaml": "hf_key: lm_head.weight\n",
        "README.md": "export HF_TOKEN=your_token_here\n",
        "vocab.json": '{"password": 1234, "token": 56789012, "merges": ["token", "izations"]}',
        ".env.example": "HF_TOKEN=\n",
    }
    snapshot = snap(write(repo, files), out)
    assert {name: (snapshot.path / name).read_text() for name in files} == files
