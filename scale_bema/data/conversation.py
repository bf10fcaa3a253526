"""A conversation as its model should learn it, with an account of what the template leaves out."""

import re
from collections import Counter
from itertools import starmap
from typing import Any

from scale_bema.data.chat import ChatFormat, Tools, trained_turns
from scale_bema.data.dialect import END_THINK, HIDDEN_END_THINK, Dialect, separate_reasoning
from scale_bema.data.messages import Message
from scale_bema.data.rows import show, show_keys
from scale_bema.data.samples import ANSWER, MARK, QUESTION, TOOL
from scale_bema.data.tokenization import RowText
from scale_bema.data.tool_calls import function_of
from scale_bema.data.turn_ends import TurnEnds
from scale_bema.errors import InputError

USUAL_ROLES = {"system", "user", "assistant", "tool"}
# Such as <think> and [THINK], which a template may rewrite without losing what they enclose.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")


class ConversationFormat:
    def __init__(self, tokenizer: Any, with_tools: bool) -> None:
        self._chat = chat = ChatFormat(tokenizer, with_tools)
        self.is_fallback = chat.is_fallback
        self._dialect = Dialect(chat)
        self.ends = TurnEnds(chat, tokenizer.eos_token, self._dialect.sample_call)
        sample = chat.try_render([QUESTION, ANSWER], [TOOL])
        self._ignores_tools = bool(sample) and MARK not in sample

    def format(self, where: str, messages: list[Message], tools: Tools, context: int) -> RowText:
        """The conversation as text. Turns among the first `context` messages get no loss."""
        try:
            return self._format(where, self._dialect.translate(where, messages), tools, context)
        except InputError as error:
            # A template's own complaint seldom names the role that it stumbled over.
            if unusual := sorted({message["role"] for message in messages} - USUAL_ROLES):
                raise InputError(f"{error} (Unusual roles here: {show_keys(unusual)}.)") from error
            raise

    def _format(self, where: str, messages: list[Message], tools: Tools, context: int) -> RowText:
        row = self._chat.format(where, messages, tools, context)
        if not row.spans:
            return row
        turns = [messages[turn] for turn in trained_turns(messages, context)]
        learned = [row.text[start:end] for start, end in row.spans]
        _require_calls(where, turns, "".join(learned))
        # Generation tags may enclose several parts of a turn, and then all turns are one group.
        groups = [(turns, "".join(learned))]
        if not self._chat.has_tags:
            groups = [([turn], text) for turn, text in zip(turns, learned, strict=True)]
        remarks = {
            "lost text": not all(starmap(_are_whole, groups)),
            "lost system": self._loses_system_turn(where, messages, tools),
            "lost tools": tools and self._ignores_tools,
        }
        row = row._replace(
            text=row.text.replace(HIDDEN_END_THINK, END_THINK),
            remarks=tuple(remark for remark, applies in remarks.items() if applies),
        )
        return self.ends.end_spans(row, turns)

    def _loses_system_turn(self, where: str, messages: list[Message], tools: Tools) -> bool:
        """Refuses the loss of any other turn: the model would learn to make up what it said."""
        marks = {
            index: f"{MARK}n{index}n"
            for index, message in enumerate(messages)
            if message["role"] not in ("user", "assistant") and message["content"].strip()
        }
        marked = [m | {"content": marks[i]} if i in marks else m for i, m in enumerate(messages)]
        text = self._chat.try_render(marked, tools) if marks else ""
        lost = [index for index, mark in marks.items() if text and mark not in text]
        for index in lost:
            if (role := messages[index]["role"]) != "system":
                raise InputError(
                    f"{where}: the chat template leaves out message {index + 1}, whose role is "
                    f"{show(role)}. Give it a role that the template knows, or remove it."
                )
        return bool(lost)


def _require_calls(where: str, turns: list[Message], learned: str) -> None:
    """Some templates write only a turn's first call, or only calls without content."""
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    for name, count in Counter(function_of(call)["name"] for call in calls).items():
        if learned.count(name) < count:
            raise InputError(
                f"{where}: the chat template leaves out a call of the tool {show(name)}. "
                "It may take only one call in a turn, or none beside other content."
            )


def _are_whole(turns: list[Message], learned: str) -> bool:
    """Whether the turns' content and reasoning are in `learned`, but for tags and white space."""
    texts = [text for t in turns for text in (t["content"], separate_reasoning(t)) if text]
    if all(text.strip() in learned for text in texts):
        return True
    squeezed = "".join(TAG.sub("", learned).split())
    return all("".join(TAG.sub("", text).split()) in squeezed for text in texts)
