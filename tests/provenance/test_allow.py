"""Whatever a snapshot changes or leaves out is named, and the user can allow it."""

import subprocess

from scale_bema.cli.main import main
from scale_bema.provenance import SnapshotConfig
from tests.provenance.repo import (
    HEX_FAKE,
    PEM_FAKE,
    all_bytes,
    commit,
    git,
    manifest,
    snap,
    tree,
    write,
)


def test_a_script_finds_the_env_files_that_it_sources(repo, out):
    script = '. ./common.env; . ./.env; . ./new.env; . ./load_secrets.sh; say "$STEPS $N $M $KEY"'
    tracked = {
        "common.env": f'STEPS=20\nsay() {{ echo "$1"; }}\nKEY={HEX_FAKE}\n',
        ".env": "export N=2\n",
        "load_secrets.sh": "TOKEN=$(true)\n",
    }
    commit(repo, tracked)
    snapshot = snap(write(repo, {"new.env": "M=3\n", ".env.local": "A=1\n"}), out)
    assert subprocess.check_output(["sh", "-ec", script], cwd=snapshot.path) == b"20 2 3 REDACTED\n"
    assert manifest(snapshot)["skipped"] == {".env.local": "secret"}


def test_each_difference_is_named_and_can_be_allowed(repo, out, tmp_path, caplog):
    commit(repo, {"a.yaml": f"lr: 1\napi_key: {HEX_FAKE[::-1]}\n", "node_modules/x.js": ""})
    others = ["secrets.yaml", ".aws/config", "x.log", "ignored/a/b.py", "p.tmpl", "runs/c.yaml"]
    write(repo, dict.fromkeys(others, "1\n") | {"a.yaml": f"lr: 2\napi_key: {HEX_FAKE}\n"})
    write(repo, {"test_key.txt": f"# For tests.\n{PEM_FAKE}"})
    (repo / "data").symlink_to(tmp_path)
    plain = snap(repo, out)

    original, copy = tree(repo), tree(plain.path)
    differing = {name for name in original if original[name] != copy.get(name)}
    assert differing == {*others, "a.yaml", "node_modules/x.js", "test_key.txt", "data"}
    named = [*manifest(plain)["skipped"], *manifest(plain)["redacted"]]
    assert all(name.startswith(tuple(named)) for name in differing)
    assert all(f" {name}" in caplog.text for name in [*named, "a.yaml:2", "test_key.txt:2"])

    caplog.clear()
    allowed = snap(repo, out, SnapshotConfig(allow=named))
    assert tree(allowed.path) == original
    assert manifest(allowed)["allowed"] == sorted(differing)
    # The key that the file held before was not allowed.
    assert HEX_FAKE[::-1].encode() not in all_bytes(allowed.path)
    diff = (allowed.path / ".provenance/head.diff").read_text().splitlines()
    line = diff.index("-api_key: REDACTED") + 1
    assert f"head.diff:{line} " in caplog.text and f"+api_key: {HEX_FAKE}" in diff
    assert "a.yaml" not in caplog.text and "leaves out" not in caplog.text
    # A job that runs from the copy takes a snapshot of its own.
    assert snap(allowed.path, out) == allowed


def test_a_comment_allows_one_line(repo, out):
    kept = f"api_key: {HEX_FAKE}  # pragma: allowlist secret\n"
    commit(repo, {"a.yaml": kept})
    snapshot = snap(write(repo, {"a.yaml": f"{kept}lr: 1\n"}), out)
    git(repo, "checkout", "--quiet", "a.yaml")
    git(repo, "apply", snapshot.path / ".provenance/head.diff")
    assert tree(snapshot.path) == tree(repo)
    snapshot = snap(write(repo, {"a.yaml": f"token: {HEX_FAKE}\n{kept}"}), out)
    assert (snapshot.path / "a.yaml").read_text() == f"token: REDACTED\n{kept}"


def test_an_allowed_path_that_is_absent_or_behind_a_link_is_pointed_out(
    repo, out, tmp_path, caplog
):
    (repo / "data").symlink_to(write(tmp_path / "data", {"a.txt": "1"}))
    snapshot = snap(repo, out, SnapshotConfig(allow=["data", "data/a.txt", "typo.env"]))
    assert "holds nothing of: data/a.txt, typo.env" in caplog.text
    assert (snapshot.path / "data/a.txt").read_text() == "1"


def test_a_diff_hides_a_secret_whose_name_is_outside_the_hunk(repo, out):
    filler = "".join(f"  n{n}: 1\n" for n in range(9))
    # Git quotes the second file's first line in the hunk's header.
    first, second = f"wandb:\n{filler}", f"token: {HEX_FAKE}\n{filler}"
    commit(repo, {"a.yaml": f"{first}  key: {HEX_FAKE}\n", "b.yaml": second, "k.txt": PEM_FAKE})
    edits = {"a.yaml": first, "b.yaml": f"{second}  z: 1\n", "k.txt": "gone\n"}
    snapshot = snap(write(repo, edits), out)
    everything = all_bytes(snapshot.path).decode()
    assert "-  key: REDACTED" in everything and "+gone" in everything
    assert HEX_FAKE not in everything and "QUJD" not in everything


def test_a_reused_snapshot_keeps_its_own_terms(repo, caplog):
    gpu = "CUDA_VISIBLE_DEVICES=GPU-8932f937-d72c-4106-c12f-20bd9faed9f6\n"
    commit(repo, {"a.yaml": f"api_key: {HEX_FAKE}\n", "common.env": gpu})

    def launch(name, *flags):
        caplog.clear()
        assert main(["snapshot", name, "--reuse", "--source", str(repo), *flags]) == 0
        return caplog.text

    launch("open", "--allow", "a.yaml")
    assert "later changes" not in launch("open")
    launch("closed")
    said = launch("closed", "--allow", "a.yaml")
    assert "without allowing a.yaml" in said and "later changes" not in said
    inner = snap(repo / "code_snapshots" / "closed", repo.parent / "inner")
    assert manifest(inner)["redacted"] == ["a.yaml"]
