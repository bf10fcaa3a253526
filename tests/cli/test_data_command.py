from scale_bema.cli.main import main
from tests.data.helpers import write_jsonl


def test_it_shows_examples_lengths_and_every_row_that_is_cut_or_dropped(tmp_path, capsys):
    pairs = [("a", "b\x1b"), ("a", "bcdefg"), ("a", ""), ("a", "cdefgh"), ("a", "defghi")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": p, "response": r} for p, r in pairs])
    flags = [f"--data.train={path}", f"--data.eval={path}", "--data.max-length", "6", "--bema"]
    assert main(["data", *flags, "--examples", "2", "--rows", "2"]) == 0
    output = capsys.readouterr().out.replace(str(path), "FILE")
    assert output.startswith(
        "Example 1 of 4: 5 tokens, with a loss on the 3 between « and ».\n"
        "  a\n  «b\\x1b<|endoftext|>»\n\n"
        "Example 4 of 4: 6 tokens, with a loss on the 4 between « and ».\n  a\n  «defg»\n"
    )
    table = [line.split() for line in output.splitlines()]
    assert ["train", "5", "6", "6", "6", "6", "23"] in table
    assert ["train,", "with", "a", "loss", "3", "4", "4", "4", "4", "15"] in table
    assert "train: 1 of 5 rows dropped for an empty text" in output
    assert "train: 3 of 5 rows truncated" in output
    assert "\n  FILE, line 2\n  FILE, line 4\n  and 1 more (--rows)\n" in output


def test_a_mistake_is_one_line(tmp_path, capsys):
    assert main(["data", "--data.train", str(tmp_path / "none.jsonl")]) == 2
    assert capsys.readouterr().err.startswith("scale-bema data: error: There is no file")
