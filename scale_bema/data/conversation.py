"""A conversation as its model should learn it, with an account of what the template leaves out."""

import re
from bisect import bisect_left
from itertools import starmap
from typing import Any

from scale_bema.data.chat import Tools
from scale_bema.data.dialect import END_THINK, HIDDEN_END_THINK, Dialect, separate_reasoning
from scale_bema.data.messages import Message
from scale_bema.data.rows import show, show_keys
from scale_bema.data.samples import ANSWER, MARK, QUESTION, TOOL
from scale_bema.data.tokenization import RowText, Span
from scale_bema.data.tool_calls import arguments_of
from scale_bema.data.turn_ends import TurnEnds
from scale_bema.data.turns import TurnFinder
from scale_bema.errors import InputError

USUAL_ROLES = {"system", "user", "assistant", "tool"}
# Such as <think> and [THINK], which a template may rewrite without losing what they enclose.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")


class ConversationFormat:
    def __init__(self, tokenizer: Any, with_tools: bool) -> None:
        self._chat = chat = TurnFinder(tokenizer, with_tools)
        self.is_fallback = chat.is_fallback
        self._dialect = Dialect(chat)
        self.ends = TurnEnds(chat, tokenizer.eos_token, self._dialect.sample_call)
        sample = chat.try_render([QUESTION, ANSWER], [TOOL])
        self._ignores_tools = bool(sample) and MARK not in sample

    def format(self, where: str, messages: list[Message], tools: Tools, context: int) -> RowText:
        """The conversation as text. Turns among the first `context` messages get no loss."""
        try:
            return self._format(
                where, self._dialect.translate(where, messages, context), tools, context
            )
        except InputError as error:
            # A template's own complaint seldom names the role that it stumbled over.
            if unusual := sorted({message["role"] for message in messages} - USUAL_ROLES):
                raise InputError(f"{error} (Unusual roles here: {show_keys(unusual)}.)") from error
            raise

    def _format(
        self, where: str, by_place: dict[int, Message], tools: Tools, context: int
    ) -> RowText:
        chat, places, given = self._chat, list(by_place), list(by_place.values())
        context = bisect_left(places, context)
        messages = chat.without_unwritten(given, tools)
        row = chat.format(where, messages, tools, context)
        if not row.spans:
            return row
        trained = chat.trained_turns(messages, context)
        if name := chat.untrained_call(row, messages, tools, trained):
            raise InputError(
                f"{where}: the chat template leaves out a call of the tool {show(name)}. "
                "It may take only one call in a turn, or none beside other content."
            )
        turns = [given[turn] for turn in trained]
        # Generation tags may enclose several parts of a turn, and then all turns are one group.
        groups, later_spans = [(turns, _text_of(row, row.spans))], []
        if not chat.has_tags:
            groups = []
            for turn, span in zip(trained, row.spans, strict=True):
                later = chat.text_after_results(row, messages, tools, turn, span[1])
                groups.append(([given[turn]], _text_of(row, [span, *later])))
                later_spans += later
        emptied = trained != chat.trained_turns(given, context)
        calls = (call for turn in turns for call in turn.get("tool_calls", ()))
        remarks = {
            "lost text": emptied or not all(starmap(_are_whole, groups)),
            "lost system": self._loses_system_turn(where, messages, tools, places),
            "lost tools": tools and self._ignores_tools,
            "text arguments": any(isinstance(arguments_of(call), str) for call in calls),
        }
        row = row._replace(
            text=row.text.replace(HIDDEN_END_THINK, END_THINK),
            remarks=tuple(remark for remark, applies in remarks.items() if applies),
        )
        row = self.ends.end_spans(row, turns)
        return row._replace(spans=sorted(row.spans + later_spans))

    def _loses_system_turn(
        self, where: str, messages: list[Message], tools: Tools, places: list[int]
    ) -> bool:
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
                    f"{where}: the chat template leaves out message {places[index] + 1}, whose "
                    f"role is {show(role)}. Give it a role that the template knows, or remove it."
                )
        return bool(lost)


def _text_of(row: RowText, spans: list[Span]) -> str:
    return "".join(row.text[start:end] for start, end in spans)


def _are_whole(turns: list[Message], learned: str) -> bool:
    """Whether the turns' content and reasoning are in `learned`, but for tags and white space."""
    texts = [text for t in turns for text in (t["content"], separate_reasoning(t)) if text]
    if all(text.strip() in learned for text in texts):
        return True
    squeezed = "".join(TAG.sub("", learned).split())
    return all("".join(TAG.sub("", text).split()) in squeezed for text in texts)
