"""Finds the turns that `ChatFormat` misplaces: those with tool calls, or with reasoning alone."""

import re
from copy import deepcopy
from itertools import accumulate

from scale_bema.data.chat import SENTINEL, ChatFormat, Tools
from scale_bema.data.dialect import REASONING_KEYS, separate_reasoning
from scale_bema.data.messages import Message
from scale_bema.data.samples import MARK
from scale_bema.data.tokenization import RowText, Span, common_prefix_len
from scale_bema.data.tool_calls import function_of


class TurnFinder(ChatFormat):
    def without_unwritten(self, messages: list[Message], tools: Tools) -> list[Message]:
        """Messages with the same rendering, less the text and reasoning that it leaves out.

        gpt-oss drops a call's reasoning once an answer follows, so a part of the conversation
        would otherwise not render as it does within the whole.
        """
        text = ""
        for index, turn in enumerate(messages):
            content, reasoning = turn["content"] or "", separate_reasoning(turn)
            if (content or reasoning) and ("tool_calls" in turn or not content.strip()):
                text = text or self.try_render(messages, tools)
                bare = {key: turn[key] for key in turn if key not in REASONING_KEYS}
                shorter = _replaced(messages, index, bare | {"content": ""})
                if text and self.try_render(shorter, tools) == text:
                    messages = shorter
        return messages

    def text_after_results(
        self, row: RowText, messages: list[Message], tools: Tools, turn: int, call_end: int
    ) -> list[Span]:
        """Where a calling turn's text is, if it is written after the results, as by Gemma 4."""
        if not (messages[turn].get("tool_calls") and messages[turn]["content"]):
            return []
        marked = _replaced(messages, turn, messages[turn] | {"content": SENTINEL})
        before, found, after = self.try_render(marked, tools).partition(SENTINEL)
        start, end = len(before), len(row.text) - common_prefix_len(after[::-1], row.text[::-1])
        if found and call_end <= start < end and row.text.startswith(before):
            return [(start, self._extend_to_stop(row.text, start, end))]
        return []

    def untrained_call(
        self, row: RowText, messages: list[Message], tools: Tools, turns: list[int]
    ) -> str | None:
        """The name of a tool whose call in one of `turns` has no loss.

        Each name is marked and rendered, since a name such as `message` may occur anywhere.
        """
        marked, names = list(messages), []
        for turn in turns:
            marked[turn] = deepcopy(messages[turn])
            for function in map(function_of, marked[turn].get("tool_calls", ())):
                names.append(function["name"])
                function["name"] += f"{MARK}{len(names) - 1}n"
        pieces = re.split(rf"{MARK}(\d+)n", self.try_render(marked, tools) if names else "")
        if "".join(pieces[::2]) != row.text:  # No calls, or the template goes by a tool's name.
            learned = "".join(row.text[start:end] for start, end in row.spans)
            return next((name for name in names if learned.count(name) < names.count(name)), None)
        places = zip(accumulate(map(len, pieces[::2])), map(int, pieces[1::2]), strict=False)
        found = {call for at, call in places if any(start < at <= end for start, end in row.spans)}
        return next((name for call, name in enumerate(names) if call not in found), None)

    def _has_content(self, message: Message) -> bool:
        return super()._has_content(message) or bool(separate_reasoning(message))

    def _find_turn(self, text: str, messages: list[Message], tools: Tools, turn: int) -> Span:
        start, end = super()._find_turn(text, messages, tools, turn)
        if turn and "tool_calls" in messages[turn]:
            # The sentinel is an answer, at which gpt-oss drops the reasoning of earlier calls too.
            prompt = self._render(messages[:turn], tools, add_generation_prompt=True)
            start = max(start, len(prompt)) if text.startswith(prompt) else start
        return start, end


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]
