"""The same chats give the same tokens, however the `datasets` library has stored them."""

import pytest

from scale_bema.errors import InputError
from tests.data.helpers import read, tokenizer_with, write_jsonl

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{{ m.tool_calls | tojson if 'tool_calls' in m }}{{ eos_token }}{% endfor %}"
)
TOKENIZER = tokenizer_with(TEMPLATE)


def chat(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"properties": {key: {"type": "any"} for key in arguments}}
    return {
        "messages": [
            {"role": "user", "content": 'It\'s "é" \\ None\n] [array(1.)'},
            {"role": "assistant", "content": "", "tool_calls": [call, call]},
            {"role": "tool", "content": '{"a":1}'},
            {"role": "assistant", "content": "4"},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


# Here Arrow loses nothing that cannot be told from the other rows.
ROWS = [
    chat("a", z="x/y", n=3, day="2024-01-31", sizes=[1, 2], heat=20.0, box={"w": 1}),
    chat("b", n=0.3, box={"h": 2}, on=[True, False], code="007"),
    chat("c"),
    {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
]
# Here it loses the keys' order, a null, and which whole number was a float.
LOSSY = [chat("a", x=1, y=2.0, z=None), chat("b", y=3, x=2.5), chat("c", x=4.0)]


def stored_forms(table, folder):
    table.to_json(folder / "a.jsonl")
    table.to_json(folder / "a.json", lines=False)
    table.to_csv(folder / "a.csv")
    table.to_parquet(folder / "a.parquet")
    table.save_to_disk(folder / "saved")
    return [folder / name for name in ("a.jsonl", "a.json", "a.csv", "a.parquet", "saved")]


def unmarked(texts):
    return [text.replace("«", "").replace("»", "") for text in texts]


def test_json_lines_give_the_templates_own_text(tmp_path):
    theirs = [
        TOKENIZER.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)
        for row in ROWS
    ]
    ours = unmarked(read(write_jsonl(tmp_path / "a.jsonl", ROWS), TOKENIZER))
    assert ours == [text.replace(TOKENIZER.eos_token, "$") for text in theirs]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, LOSSY], ids=["plain", "lossy"])
@pytest.mark.parametrize("made", ["from a list", "from a file"])
def test_every_format_gives_the_same(tmp_path, datasets, rows, made):
    (tmp_path / "folder").mkdir()
    original = write_jsonl(tmp_path / "folder/train.jsonl", rows)
    if made == "from a list":  # Structs that have every row's keys.
        table = datasets.Dataset.from_list(rows)
    else:  # JSON text wherever the keys vary.
        table = datasets.load_dataset("json", data_files=str(original), split="train")
    expected = read(original, TOKENIZER)
    for source in (*stored_forms(table, tmp_path), original.parent):
        assert read(source, TOKENIZER) == expected, source.name


@pytest.mark.slow
def test_a_prompt_and_completion_of_messages_in_every_format(tmp_path, datasets):
    rows = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in ROWS]
    expected = read(write_jsonl(tmp_path / "original.jsonl", rows), TOKENIZER)
    for source in stored_forms(datasets.Dataset.from_list(rows), tmp_path):
        assert read(source, TOKENIZER) == expected, source.name


@pytest.mark.slow
def test_text_that_arrow_took_for_a_date_is_text_again(tmp_path, datasets):
    row = chat("a", day="2024-01-31", at="2024-01-31T08:30:00")
    row["messages"] = [{"tool_calls": None} | message for message in row["messages"]]
    original = write_jsonl(tmp_path / "original.jsonl", [row])
    table = datasets.load_dataset("json", data_files=str(original), split="train")
    assert "timestamp" in str(table.features)
    for source in stored_forms(table, tmp_path)[2:]:  # `to_json` writes a time as a number.
        assert read(source, TOKENIZER) == read(original, TOKENIZER), source.name


def test_arguments_stored_as_text_are_taken_exactly(tmp_path):
    row, arguments = chat("a"), '{"y": null, "x": [2.0, 2.5]}'
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = arguments
    assert arguments in read(write_jsonl(tmp_path / "a.jsonl", [*LOSSY, row]), TOKENIZER)[-1]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[{'role': 'user'} ... {'role': 'user'}]", "a list was cut short"),
        ("[{'v': array([0, 1, ..., 1199], shape=(1200,))}]", "a list was cut short"),
        ("[{'content': 'Well...'", "not valid JSON"),
        ("[" + "\\'" * 99_999, "not valid JSON"),
    ],
    ids=len,
)
def test_a_list_that_was_not_printed_whole_is_refused(tmp_path, cell, cause):
    (tmp_path / "a.csv").write_text(f'messages\n"{cell}"\n')
    with pytest.raises(InputError, match=f"line 2, in 'messages': {cause}"):
        read(tmp_path / "a.csv")
