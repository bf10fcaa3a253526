"""Finds an answer in a rendered chat, and tells whether it stands there as it would in use."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from copy import deepcopy
from itertools import accumulate

from scale_bema.data.chat.dialect import END_THINK, separate_reasoning
from scale_bema.data.chat.messages import Message
from scale_bema.data.chat.template import MARK, ChatTemplate, Tools
from scale_bema.data.chat.tool_calls import function_of
from scale_bema.data.chat.turn_ends import Marked, TurnEnds
from scale_bema.data.rows import show
from scale_bema.data.tokenization import Span, common_prefix_len
from scale_bema.errors import InputError

MARKED_ANSWER = {"role": "assistant", "content": MARK}
# Such as <think> and [THINK], which a template may rewrite without losing what they enclose.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")

# A prompt may end by opening the reasoning, or by closing it so that the model does not reason.
_OPEN = r"(?:<[^<>/]*think[^<>/]*>|\[THINK\]|<\|channel>thought)\s*"
_CLOSE = r"(?:</[^<>]*think[^<>]*>|\[/THINK\]|<channel\|>)\s*"
THINKING_SWITCH = re.compile(rf"(?:{_OPEN})?(?P<off>{_CLOSE})?\Z")


class Rendering:
    """The text of some messages. With `prompted`, it ends with the prompt for another answer."""

    def __init__(
        self,
        template: ChatTemplate,
        ends: TurnEnds,
        messages: list[Message],
        tools: Tools,
        prompted: bool = False,
    ) -> None:
        self._template, self._ends, self._tools, self._prompted = template, ends, tools, prompted
        self.messages = messages
        self.text, self._tagged = template.render_tagged(messages, tools, prompted)

    def find(self, turn: int, prompt: str) -> list[Span]:
        """The parts of the text that the model writes in a turn. Empty if the turn is left out."""
        if self._template.has_tags:
            parts = [self._ends.whole_turn(self.text, s) for s in self._tagged_parts(turn)]
            if parts and _switch(prompt)["off"] and _reasons(self.messages[turn]):
                # The tags leave out what this prompt fills in, and here that is the reasoning.
                parts[0] = min(parts[0][0], common_prefix_len(prompt, self.text)), parts[0][1]
            return _merged(parts)
        if not (span := self._changed_part(turn)):
            return []
        (start, end), calls = span, "tool_calls" in self.messages[turn]
        if prompt and self.text.startswith(prompt):
            if self._template.writes_after_prompt:
                start = min(start, len(prompt))
            if calls:  # At the marked answer, gpt-oss drops the reasoning of earlier calls too.
                start = max(start, len(prompt))
        span = self._ends.whole_turn(self.text, (start, end), calls)
        later = self._text_after_results(turn, span[1])
        return [span, self._ends.whole_turn(self.text, later)] if later else [span]

    def written(self, spans: list[Span], prompt: str) -> str:
        """An answer's text, with any that generation tags leave without a loss."""
        if not spans:
            return ""
        return self.text[min(spans[0][0], common_prefix_len(prompt, self.text)) : spans[-1][1]]

    def last_answer(self, turn: int, spans: list[Span], prompt: str, number: int) -> Marked:
        """The text and the spans of an example's last answer, which must be whole there."""
        answer, written = self.messages[turn], self.written(spans, prompt)
        self.require_calls([turn], spans)
        if spans and is_whole(answer, written):
            return self._ends.close(self.text, spans, "tool_calls" in answer)
        if is_whole({"content": answer["content"]}, written) and separate_reasoning(answer):
            lost, advice = "the reasoning", "Put it into the content, or remove it."
        elif "tool_calls" in answer:
            lost, advice = "the text beside the tool call", "Remove that text."
        else:
            lost, advice = "some of the content", "Remove what it strips, such as reasoning."
        raise InputError(f"the chat template leaves out {lost} of message {number}. {advice}")

    def require_calls(self, turns: list[int], spans: list[Span]) -> None:
        """Each tool call of `turns` must lie in one of the sorted `spans`.

        Each name is marked and rendered, since a name such as `message` may occur anywhere.
        """
        marked, names = list(self.messages), []
        for turn in (turn for turn in turns if "tool_calls" in marked[turn]):
            marked[turn] = deepcopy(marked[turn])
            for function in map(function_of, marked[turn]["tool_calls"]):
                names.append(function["name"])
                function["name"] += f"{MARK}{len(names) - 1}n"
        text = self._template.try_render(marked, self._tools, self._prompted) if names else ""
        pieces = re.split(rf"{MARK}(\d+)n", text)
        if "".join(pieces[::2]) != self.text:  # No calls, or the template goes by a tool's name.
            return
        edges = [edge for span in spans for edge in span]
        places = zip(accumulate(map(len, pieces[::2])), map(int, pieces[1::2]), strict=False)
        found = {call for place, call in places if bisect_left(edges, place) % 2}
        if lost := [name for call, name in enumerate(names) if call not in found]:
            raise InputError(
                f"the chat template leaves out a call of the tool {show(lost[0])}. "
                "It may take no calls, only one in a turn, or none beside other content."
            )

    def _tagged_parts(self, turn: int) -> list[Span]:
        turns = [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]
        number = turns.index(turn)
        if len(self._tagged) == len(turns):
            return [self._tagged[number]]

        def parts_before(turn: int) -> int:
            return len(self._template.render_tagged(self.messages[:turn], self._tools, True)[1])

        first = parts_before(turn) if number else 0
        return self._tagged[first : parts_before(turns[number + 1]) if turn < turns[-1] else None]

    def _changed_part(self, turn: int) -> Span | None:
        """The part of the text that changes when a mark replaces one turn.

        Searching for the turn's content would not do: the user's turn may hold it too.
        """
        text, earlier, later = self.text, self.messages[:turn], self.messages[turn + 1 :]
        through = self.messages[: turn + 1]
        try:
            before, found, after = self._around_mark(
                [*earlier, MARKED_ANSWER, *later], self._prompted
            )
            start = common_prefix_len(before, text)
            end = len(text) - common_prefix_len(after[::-1], text[start:][::-1])
        except InputError:  # Some templates refuse a tool's result that follows no call.
            before, found, _ = self._around_mark([*earlier, MARKED_ANSWER])
            start = common_prefix_len(before, text)
            end = common_prefix_len(self._template.render(through, self._tools), text)
        if later and later[0]["role"] == "tool":
            # Some templates write a tool's result inside the turn that called the tool.
            call, result, _ = self._around_mark([*through, later[0] | {"content": MARK}])
            end = min(end, len(call)) if result and text.startswith(call) else end
        return (start, end) if found else None

    def _text_after_results(self, turn: int, call_end: int) -> Span | None:
        """Where a calling turn's text is, if it is written after the results, as by Gemma 4."""
        message = self.messages[turn]
        if not ("tool_calls" in message and message["content"]):
            return None
        marked = replaced(self.messages, turn, message | {"content": MARK})
        before, found, after = self._around_mark(marked, self._prompted)
        start, end = len(before), len(self.text) - common_prefix_len(after[::-1], self.text[::-1])
        is_later = found and call_end <= start < end and self.text.startswith(before)
        return (start, end) if is_later else None

    def _around_mark(self, messages: list[Message], prompted: bool = False) -> tuple[str, str, str]:
        return self._template.render(messages, self._tools, prompted).partition(MARK)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def is_whole(answer: Message, text: str) -> bool:
    """Whether `text` has an answer's content, reasoning and calls, but for tags and white space."""
    names = [function_of(call)["name"] for call in answer.get("tool_calls", ())]
    if any(text.count(name) < names.count(name) for name in set(names)):
        return False
    parts = [part for part in (answer["content"], separate_reasoning(answer)) if part]
    if all(part.strip() in text for part in parts):
        return True
    squeezed = "".join(TAG.sub("", text).split())
    return all("".join(TAG.sub("", part).split()) in squeezed for part in parts)


def without_switch(prompt: str) -> str:
    return prompt[: _switch(prompt).start()]


def is_prompted_not_to_think(prompt: str, answer: Message) -> bool:
    """Whether the prompt turns reasoning off, for an answer that indeed has none."""
    return bool(_switch(prompt)["off"]) and not _reasons(answer)


def _reasons(answer: Message) -> bool:
    return bool(separate_reasoning(answer)) or END_THINK in (answer["content"] or "")


def _switch(prompt: str) -> re.Match[str]:
    found = THINKING_SWITCH.search(prompt, max(len(prompt) - 80, 0))
    assert found  # If only the empty text at the end.
    return found
