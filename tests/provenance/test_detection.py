"""Everyday secrets are taken out, and nothing else is. Each secret is made up at run time."""

import base64
import json
import random
import string

import pytest
import yaml

from scale_bema.provenance import redact
from scale_bema.provenance.rules import syntax_of
from scale_bema.provenance.secrets import find_secrets, find_secrets_in_all, replace_secrets
from tests.provenance.repo import all_bytes, commit, manifest, snap, tree, write

ALPHANUMERIC = string.ascii_letters + string.digits


def made_up(rng, length, alphabet=ALPHANUMERIC):
    return "".join(rng.choices(alphabet, k=length))


# § stands for the secret, in a file with this suffix.
RANDOM_PLACES = [
    (".py", 'api_key: Optional[str] = "§"'),
    (".py", 'parser.add_argument("--judge_key", type=str, default="§")'),
    (".py", 'headers["Authorization"] = "Bearer " + "§"'),
    (".sh", ': "${TOGETHER_KEY:=§}"'),
    (".sh", 'curl -H "Authorization: Basic §" https://example.com'),
    (".sh", 'wget --header="PRIVATE-TOKEN: §" https://example.com'),
    (".sh", "git clone https://§@example.com/a.git"),
    (".yaml", "webhook_url: https://hooks.example.com/services/T0000/B0000/§"),
    (".yaml", "notify: https://example.com/api/webhooks/123456789012345678/§"),
    (".yaml", "data: https://example.com/a.jsonl?sv=2024-11-04&sig=§&sp=r"),
    (".yaml", "data: https://example.com/a?X-Amz-Expires=60&X-Amz-Signature=§"),
    (".yaml", "url: https://api.example.com/v1?key=§"),
    (".yaml", "env:\n  - name: JUDGE_TOKEN\n    value: §"),
    (".yaml", "class_token: §"),
    (".yaml", "api_keys:\n  local: none\n  judge: §"),
    (".sh", 'curl -H "Cookie: session=§" https://example.com'),
    (".py", 'JUDGE: Final[str] = "§"'),
    (".py", 'POOL = ["§", other]'),
    (".py", 'db = connect("host", "me", "§")'),
    (".py", '"""Use § if the other one is rate limited."""'),
    (".py", 'sys.argv += ["-k", "§"]'),
    (".py", 'headers = dict(x="§")'),
    (".py", 'SALT = b"§"'),
    (".py", 'AZURE_OPENAI_SWEDEN = "§"'),
    (".py", 'load(name, revision="main", auth="§")'),
    (".sh", "python eval.py gpt-4o § 16"),
    (".sh", "KEYS=(§ other)"),
    (".sh", "mc alias set store https://s3.example.com me §"),
    (".sh", 'curl "https://example.com/data?appid=§&q=1"'),
    (".sbatch", "srun --export=ALL,W=§ python train.py"),
    (".yaml", "judges: [§, b]"),
    (".yaml", "comet: §  # personal"),
    (".json", '{"anthropic": "§"}'),
    (".toml", 'index = { user = "me", pw2 = "§" }'),
    (".env", "TOKEN=§"),
    (".txt", "alice §"),
    (".md", "| judge | `§` |"),
    (".ipynb", '{"cells": [{"source": ["k = \\"§\\"\\n"]}]}'),
    (".js", "new Client(`§`)"),
    (".py", 'twilio = Client(sid, "§")'),
    (".py", 'PROVIDERS = {\n    "together": ("https://api.together.xyz", "§"),\n}'),
    (".py", 'k = random.choice(["§", backup])'),
    (".py", 'requests.get(URL, params={"k": "§"})'),
    (".py", 'run = wandb.init(id=run_id); use("§")'),
    (".py", 'if request.args["t"] != "§":'),
    (".py", 'MODEL, WHO = "gpt-4o", "§"'),
    (".py", 'cipher = Fernet(b"§")'),
    (".py", 'call("model", "§")'),
    (".sh", "aws configure set aws_secret_access_key §"),
    (".sh", "docker run -e HF=§ image"),
    (".sh", "set -x FIREWORKS §"),
    (".sh", "curl https://rpc.example.io/v3/§"),
    (".sh", 'ssh node "cd /work && X=§ ./go"'),
    (".yaml", "models:\n  - name: judge\n    access: §"),
    (".yaml", "environment:\n  - MINIO=§"),
    (".yaml", "run: |\n  login.sh §"),
    (".json", '{"id": 3, "value": "§"}'),
    (".cfg", "conn = Endpoint=sb://a.example.net/;Shared=§"),
    (".txt", "old: §  (expired?)"),
    (".md", "- **Mistral**: §"),
    (".txt", "§"),
]
PASSWORD_PLACES = [
    (".py", 'connect(host="db", password="§")'),
    (".py", 'os.environ["PGPASSWORD"] = "§"'),
    (".py", 'get(url, auth=("me", "§"))'),
    (".py", 'smtp.login("me", "§")'),
    (".py", 'connect("host=db password=§ user=me")'),
    (".mk", "DB_PASSWORD := §"),
    (".yaml", 'env:\n  - name: DB_PASSWORD\n    value: "§"'),
    (".sh", "export DB_PASS=§"),
    (".sh", "export RABBIT_PASS=§"),
    (".sh", "MYSQL_PWD='§' mysql"),
    (".sh", "curl -u trainer:§ https://example.com/data"),
    (".sh", 'curl --user "trainer:§" https://example.com/data'),
    (".sh", "curl -s \\\n  -u trainer:§ \\\n  https://example.com/data"),
    (".sh", "mysql -u root -p§ runs"),
    (".sh", "sshpass -p '§' ssh node"),
    (".sh", "docker login -u me -p § example.com"),
    (".sh", "fetch --password § --user me"),
    (".yaml", "password: §  # ours"),
    (".yaml", "store: postgresql+psycopg://me:§@db/runs"),
    (".yaml", "cache: redis://:§@db:6379"),
    (".ini", "[db]\npasswd = §"),
    (".properties", "db.url=jdbc:mysql://db/runs?user=me&password=§&ssl=1"),
    (".xml", "<password>§</password>"),
    (".json", '{"client_secret": "§"}'),
    (".md", "export SMTP_PASSWORD=§"),
]


def everyday_secrets(rng):
    """Each is a file's suffix, its text with § for the secret, and the secret."""
    for suffix, text in RANDOM_PLACES:
        yield suffix, text, made_up(rng, 32)
        yield suffix, text, made_up(rng, 40, "0123456789abcdef")
    for suffix, text in PASSWORD_PLACES:
        yield suffix, text, f"Winter{rng.randrange(1000, 9999)}"
        yield suffix, text, made_up(rng, 20)
    yield ".yaml", "password: §", made_up(rng, 12, string.digits)
    yield ".yaml", "password: §", "b4d;w0rd&(x)!"
    yield ".yaml", "passphrase: §", "correct horse battery"
    yield ".yaml", "password: >-\n  §\nport: 1", made_up(rng, 12)
    for start in "%$&*@!":  # As a reference starts.
        yield ".sh", "export DB_PW='§'", f"{start}k#{made_up(rng, 6)}!"
        for suffix, text in [(".py", 'connect("db", "me", "§")'), (".env", "SIGNING=§")]:
            yield suffix, text, start + made_up(rng, 31, ALPHANUMERIC + "!@#$%^&*")
    yield ".py", 'API_KEYS = ["§"]', UUID
    yield ".sh", "export EXA_API=§", UUID
    yield ".sh", "serve --api-keys none §", UUID
    yield ".sh", "export JUDGE_KEY=§", made_up(rng, 14)
    # Known by their form alone.
    letters, upper = string.ascii_letters, string.ascii_uppercase
    forms = [("hf_", 34, letters), ("AKIA", 16, upper), ("AIza", 35), ("ghp_", 36), ("gsk_", 52)]
    forms += [("glpat-", 20), ("sk-proj-", 100), ("xai-", 80), ("npm_", 36), ("sk_live_", 24)]
    for prefix, *body in forms:
        yield ".py", 'client = Client("§")', prefix + made_up(rng, *body)
    encoded = base64.b64encode(f"use hf_{made_up(rng, 34, letters)} ".encode())
    yield ".yaml", "blob: §", encoded.decode()


def test_a_secret_is_found_among_harmless_files():
    """Small files are first scanned together. Each case here is the only secret in its batch."""
    harmless = [b"sort_key =", b"\xef\xbb\xbfa: 'open", b"a\0b\0" * 500]
    for suffix, text, key in everyday_secrets(random.Random(0)):
        data = text.replace("§", key).encode()
        syntax = syntax_of(f"a{suffix}", data)
        files = [(other, syntax) for other in (*harmless, data, b"# pragma: allowlist secret")]
        assert list(map(len, find_secrets_in_all(files))) == [0, 0, 0, 1, 0], text


@pytest.mark.parametrize(
    "alphabet",
    [ALPHANUMERIC + end for end in ("", "+/", "-_")]
    + [string.ascii_letters, string.ascii_lowercase + string.digits, "0123456789ABCDEF"]
    + [ALPHANUMERIC + "!@#$%^&*", string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)"],
)
def test_a_bare_random_value_is_found_in_any_alphabet(alphabet):
    rng = random.Random(4)
    keys = [made_up(rng, rng.randrange(40, 200), alphabet).encode() for _ in range(300)]
    data = b"\n".join(keys)
    left = replace_secrets(data, find_secrets(data, "settings", scanner=False)).split(b"\n")
    assert [line for line in left if len(line.replace(b"REDACTED", b"")) > 8] == []


def test_everyday_secrets_are_replaced_and_named_with_their_lines(repo, out, caplog):
    cases = {f"{n}{case[0]}": case[1:] for n, case in enumerate(everyday_secrets(random.Random(0)))}
    write(repo, {name: "\n" + text.replace("§", key) + "\n" for name, (text, key) in cases.items()})
    snapshot = snap(repo, out)

    copies = {name: (snapshot.path / name).read_text() for name in cases}
    assert copies == {
        n: "\n" + text.replace("§", "REDACTED") + "\n" for n, (text, _) in cases.items()
    }
    lines = {name: 2 + text[: text.index("§")].count("\n") for name, (text, _) in cases.items()}
    assert {found["path"]: found["line"] for found in manifest(snapshot)["secrets"]} == lines
    assert [name for name in cases if f" {name}:{lines[name]} " not in caplog.text] == []
    stored = all_bytes(snapshot.path).decode() + caplog.text
    assert [key for _, key in cases.values() if key in stored] == []


HASH = "9c1f" + "07be52d8a4" * 3 + "e6031b"
UUID = "8932f937-d72c-4106-c12f-20bd9faed9f6"
DIGEST = base64.b64encode(random.Random(5).randbytes(64)).decode()
NAMES = {
    "model": "meta-llama/Llama-4-Maverick-17B-128E-Instruct-GPTQ-W4A16",
    "classes": ["MiniMaxM3VLConfig", "Mxfp4HfQuantizer", "Float8E8M0FNU/Float8E4M3FN"],
    "runs": ["llama3_8b_tp2pp2cp1_mbs1gbs128_lr3e-4", "gpt3_175b_H100_BF16_TP4PP8VP6_MBS1GBS2048"],
    "run_name": f"sft-{HASH[:32]}",
    "resume": [f"/hub/models--a--b/snapshots/{HASH}", f"s3://bucket/{HASH}/data", f"out/{UUID}"],
    "output_dir": f"/scratch/{made_up(random.Random(6), 24)}/run",
    "wandb": {"id": "x7k2q9zj", "run_id": HASH[:32], "folder": "run-20260101_120000-3f9a1c7be2d4"},
    "row": {"uid": HASH, "qid": HASH[:24], "idx": HASH[:32]},
    "protein": made_up(random.Random(7), 60, "ACDEFGHIKLMNPQRSTVWY"),
    "marks": ["#" * 40, "$RUN_NAME-$SLURM_JOB_ID", "%Y-%m-%d_%H-%M-%S", "CC(=O)OC1=CC=CC=C1C#N"],
    "checksums": {"a.tar": HASH, "b.tar": DIGEST},
    "args": ["--revision", HASH, f"--commit={HASH}", UUID, f"cache-{HASH[:16]}.arrow"],
}
INNOCENT = {
    "names.json": [json.dumps(NAMES, indent=1), json.dumps(NAMES)],
    "names.yaml": [yaml.safe_dump(NAMES), f"uses: actions/checkout@{HASH}", f"rev: {HASH}"],
    "uv.lock": [
        f'{{ url = "https://example.org/ab/cd/{HASH}/a-1.0.whl", hash = "sha256:{HASH}" }}',
        f'resolved "https://example.org/a/-/a-1.0.tgz#{HASH}"\nintegrity sha512-{DIGEST}',
    ],
    "pins.txt": [
        *(f"a @ git+https://github.com/a/b.git@{HASH}", f"b==1 --hash=sha256:{HASH}"),
        *(f"{HASH}  data/train.jsonl", f"git reset --hard {HASH}", f"Fixed in commit {HASH}."),
    ],
    "vocab.txt": [DIGEST],
    "a.yaml": [
        *("user_token: user_turn", "class_token: learnable", "token: newline_char"),
        *("sink_token: reserved_special_token_250", "model_key: Qwen2ForCausalLM"),
        "hf_key: base_model.model.layers.0.self_attn.q_proj.lora_A.weight",
        *(
            "metric_key: eval/pass_at_1",
            "forward_pass: bfloat16",
            "pass_at_k: 1000",
            "secrets: inherit",
        ),
        *(f"cache_key: {HASH}", f"token: null\nrevision: {HASH}", f"public_key: {HASH}"),
        *("api_key: EMPTY", "api_key: OPENAI_API_KEY", "api_key: your-api-key", "password: ???"),
        *("password: ${{ secrets.DB }}", "password: '{{ vault_db }}'", "password: !env DB"),
        *("credentials: gcp/account.json", "ssh_key: ~/.ssh/id_ed25519", "secret: changeme"),
        "url: postgres://user:password@localhost/runs",
    ],
    "a.json": [
        '{"assistant_token": "assistant_turn", "Ġpassword": 36200, "password": "Password",',
        '"help": {"password": "Enter it twice"}, "merges": [["pass", "word1234"]]}',
    ],
    "a.sh": [
        "prepare --split_token newline_char --text_key content_v2 --password-stdin",
        'mkdir -p out2024; curl -u "$USER:$PASS" "$URL"; echo "password is missing"',
        'docker login -u me -p "$PASSWORD"; DB_PASS=$k8s_db; export PWD=/work/run1',
    ],
    "a.py": [
        "norm = qw*qw+qx*qx-qy*qy-qz*qz",
        'hf_key = "base_model.model.layers.0.self_attn.q_proj.lora_B.weight"',
        f'load(token=token, revision="{HASH}")',
        'MIX_KEY = 0x9E3779B97F4A7C15\npassword = getpass2()\nFIELD_PASSWORD = "db_password"',
        'BEGIN = "-----BEGIN PRIVATE KEY-----"  # A PEM file must start with this line, and it\n'
        'END = "-----END PRIVATE KEY-----"  # must end with this one.',
        'names = ["next_key", "Wav2Vec2ForCTC1x4y2z"]\nkey = layer1Norm2Weight3',
    ],
    "common.env": [
        f"GIT_SHA={HASH}",
        "MODEL=Qwen/Qwen2.5-7B-Instruct",
        "NCCL_IB_HCA=mlx5_0,mlx5_1",
    ],
}


def test_settings_that_only_sound_secret_stay(repo, out, caplog):
    picture = base64.b64encode(random.Random(0).randbytes(600_000)).decode()
    files = {name: "\n".join(lines) + "\n" for name, lines in INNOCENT.items()}
    files["plot.ipynb"] = json.dumps({"image/png": f"{picture}/AIza{picture[:35]}"})
    snapshot = snap(write(repo, files), out)
    assert manifest(snapshot)["secrets"] == [] and not caplog.text
    assert tree(snapshot.path) == tree(repo)


def test_a_config_is_judged_by_its_values_too():
    key = made_up(random.Random(1), 32)
    plain = {"class_token": "learnable", "hf_key": "lm_head.weight", "args": ["--sep-key", "a"]}
    assert redact(plain | NAMES) == plain | NAMES
    assert redact(["ask", key, {key: UUID, "token": {"a": UUID}}]) == [
        *("ask", "REDACTED"),
        {"REDACTED": UUID, "token": {"a": "REDACTED"}},
    ]
    secrets = {
        "groq_key": key,
        "db_pass": 1234,
        "args": ["--judge-key", key],
        "x": f"ghp_{key}abcd",
    }
    hidden = dict.fromkeys(secrets, "REDACTED") | {"args": ["--judge-key", "REDACTED"]}
    assert redact(secrets) == hidden
    assert redact([["WANDB_API_KEY", UUID], "--api-keys", UUID, UUID, "--key", f"r${key}&x"]) == [
        ["WANDB_API_KEY", "REDACTED"],
        *("--api-keys", "REDACTED", "REDACTED", "--key", "REDACTED"),
    ]


@pytest.mark.parametrize(
    ("start", "end"), [(b"\xef\xbb\xbf", b"\r\n"), (b"# \xe9\xff ", b"\n"), ("# é ".encode(), b"")]
)
def test_only_the_secrets_bytes_change_in_any_encoding(repo, out, start, end):
    key = b"ghp_" + made_up(random.Random(2), 36).encode()
    snapshot = snap(write(repo, {"a.yaml": start + b"note: " + key + end}), out)
    assert tree(snapshot.path)["a.yaml"] == start + b"note: REDACTED" + end


def test_json_still_parses_without_a_numeric_password(repo, out):
    snapshot = snap(write(repo, {"db.json": json.dumps({"password": 7**12, "port": 1})}), out)
    assert json.loads(tree(snapshot.path)["db.json"]) == {"password": "REDACTED", "port": 1}


def test_a_binary_or_utf16_file_with_a_secret_is_left_out(repo, out, caplog):
    key = "ghp_" + made_up(random.Random(3), 36)
    wide = f"a: 1\nnote: {key}\n".encode("utf-16")
    commit(repo, {"args.bin": b"\x80\x04\0\0\x8c(" + key.encode() + b"\x94", "wide.yaml": wide})
    assert manifest(snap(repo, out))["skipped"] == {"args.bin": "secret", "wide.yaml": "secret"}
    assert "leaves out, for a secret, wide.yaml:2 (github-pat)" in caplog.text
