"""Finds an answer in a rendered chat, and tells whether it stands there as it would in use."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import accumulate
from typing import NamedTuple

from scale_bema.data.chat.messages import Message, function_of
from scale_bema.data.chat.template import (
    END_THINK,
    HIDDEN_END_THINK,
    MARK,
    QUESTION,
    ChatTemplate,
    Dialect,
    Marked,
    Tools,
    TurnEnds,
    separate_reasoning,
)
from scale_bema.data.rows import MAX_ROW_CHARACTERS, show
from scale_bema.data.tokenization import Span, common_prefix_len
from scale_bema.errors import InputError

# JOINED data.chat.answers:
# Finds an answer in a rendered chat, and tells whether it stands there as it would in use.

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


# JOINED data.chat.examples:
# Shares a chat's answers out among examples, so that each follows the prompt it gets in use.
#
# An example ends with an answer, and takes the answers before it for as long as each follows its own
# prompt there and is whole. The first that does not ends the next example. Most chats make one.

# An excerpt that leaves out fewer messages than this saves no time.
MIN_LEFT_OUT = 8
# With an example for each answer, the text grows with the square of a chat's length.
MAX_CHARACTERS = 16 * MAX_ROW_CHARACTERS
DIGITS = re.compile(r"\d+")


class Example(NamedTuple):
    text: str
    spans: list[Span]
    turns: list[int]
    """The answers that it trains, in order."""


class Splitter:
    """Splits one chat. `numbers` has the number by which the user knows each message."""

    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        ends: TurnEnds,
        messages: list[Message],
        numbers: list[int],
        tools: Tools,
    ) -> None:
        self._template, self._dialect, self._ends = template, dialect, ends
        self._messages, self._numbers, self._tools = messages, numbers, tools
        self._first_answer = [message["role"] for message in messages].index("assistant")

    def examples(self, answers: list[int]) -> list[Example]:
        """The examples that train each of `answers` once. They are found from the chat's end."""
        examples, characters = [], 0
        left, stop = list(answers), len(self._messages)
        while left:
            last = left.pop()
            history = self._prompt(last)
            text, spans = self._ending_with(last, history.text, stop)
            earlier = dict(self._earlier_answers(text, history, reversed(left)))
            del left[len(left) - len(earlier) :]
            earlier_spans = sorted(span for each in earlier.values() for span in each)
            history.require_calls(list(earlier), earlier_spans)
            text = text.replace(HIDDEN_END_THINK, END_THINK)
            examples.append(Example(text, earlier_spans + spans, [*reversed(earlier), last]))
            stop, characters = (left[-1] + 1 if left else 0), characters + len(text)
            if characters > MAX_CHARACTERS:
                raise InputError(
                    "the chat template needs an example for each answer, and they have more than "
                    f"{MAX_CHARACTERS:,} characters. Split the conversation."
                )
        return examples[::-1]

    def _prompt(self, turn: int, left_out: int = 0) -> Rendering:
        """The prompt of `turn`, less `left_out` messages from the chat's first answer on."""
        first = self._first_answer
        messages = self._messages[:first] + self._messages[first + left_out : turn]
        return Rendering(self._template, self._ends, messages, self._tools, prompted=True)

    def _ending_with(self, turn: int, prompt: str, stop: int) -> Marked:
        """An example's text and the spans of its last answer, from the messages before `stop`."""
        answer = self._dialect.with_reasoning_kept(self._messages[turn])
        messages = replaced(self._messages[:stop], turn, answer)
        chat = Rendering(self._template, self._ends, messages, self._tools)
        spans = chat.find(turn, prompt)
        if stop > turn + 1 and not self._stands(chat, turn, spans, prompt):
            return self._ending_with(turn, prompt, turn + 1)
        if not spans or self._follows(chat, turn, prompt):
            return chat.last_answer(turn, spans, prompt, self._numbers[turn])
        # The answer itself changes the text before it, as when the system prompt goes only into a
        # last user turn. So it is rendered after a sample, and joined to its prompt.
        chat = Rendering(self._template, self._ends, [QUESTION, answer], None)
        sample = self._template.render([QUESTION], prompted=True)
        text, spans = chat.last_answer(1, chat.find(1, sample), sample, self._numbers[turn])
        return _join(prompt, answer, sample, text, spans)

    def _earlier_answers(
        self, text: str, history: Rendering, turns: Iterable[int]
    ) -> Iterator[tuple[int, list[Span]]]:
        """Each of `turns` with its spans in `text`, up to one that is not there as it is in use.

        `text` starts with `history`, and with the prompt of each answer that has been taken. So an
        answer is sought in the prompt of the one after it, or in an excerpt of that prompt.
        """
        following, end = len(history.messages), _end_of(history)
        prompt = history
        for turn in turns:
            for left_out in (self._can_leave_out(turn, following), 0):
                is_at_hand = not left_out and len(prompt.messages) == following
                chat = prompt if is_at_hand else self._prompt(following, left_out)
                prompt = self._prompt(turn, left_out)
                spans = chat.find(turn - left_out, prompt.text)
                if not self._stands(chat, turn - left_out, spans, prompt.text):
                    return
                if (shift := _shift(chat, spans, text, end) if left_out else 0) is not None:
                    yield turn, [(start + shift, stop + shift) for start, stop in spans]
                    following, end = turn, _end_of(prompt) + shift
                    break

    def _can_leave_out(self, turn: int, following: int) -> int:
        """How many earlier messages an excerpt can lack, and show all that matters for `turn`.

        Excerpts keep the time linear. One has the chat's start, and all from the answer before
        `turn`. A user's message may change all since the one before it, so then it has that too.
        """
        messages, start = self._messages, turn - 1
        if any(message["role"] == "user" for message in messages[turn:following]):
            while start > 0 and messages[start]["role"] != "user":
                start -= 1
        while start > 0 and messages[start]["role"] != "assistant":
            start -= 1
        return left_out if (left_out := start - self._first_answer) >= MIN_LEFT_OUT else 0

    def _stands(self, chat: Rendering, turn: int, spans: list[Span], prompt: str) -> bool:
        is_there = bool(spans) and is_whole(chat.messages[turn], chat.written(spans, prompt))
        return is_there and self._follows(chat, turn, prompt)

    def _follows(self, chat: Rendering, turn: int, prompt: str) -> bool:
        """Whether the text starts with the prompt, but for a switch that does not fit the answer.

        A forced `<think>` does not fit an answer that the template never writes after one.
        """
        if chat.text.startswith(prompt.rstrip()):
            return True
        answer = chat.messages[turn]
        if not chat.text.startswith(without_switch(prompt).rstrip()):
            return False
        if is_prompted_not_to_think(prompt, answer):
            return False
        as_last = [*chat.messages[:turn], self._dialect.with_reasoning_kept(answer)]
        return not self._template.try_render(as_last, self._tools).startswith(prompt.rstrip())


def _end_of(prompt: Rendering) -> int:
    """The length of that part of a prompt which every example of its answer has."""
    return len(without_switch(prompt.text).rstrip())


def _shift(excerpt: Rendering, spans: list[Span], text: str, end: int) -> int | None:
    """How much later `spans` are in `text`, where the excerpt ends at `end`. None if they differ.

    Only numbers may differ after the answer: some templates count the turns.
    """
    start, stop = spans[0][0], _end_of(excerpt)
    answer, latest = excerpt.text[start : min(spans[-1][1], stop)], start + end - stop
    found = text.rfind(answer, max(latest - 64, 0), latest + len(answer))
    if found < 0 or DIGITS.sub("", text[found:end]) != DIGITS.sub("", excerpt.text[start:stop]):
        return None
    return found - start


def _join(prompt: str, answer: Message, sample_prompt: str, text: str, spans: list[Span]) -> Marked:
    """`prompt`, and then what `text` has after `sample_prompt`."""
    opening, head = without_switch(sample_prompt), without_switch(prompt)
    start = common_prefix_len(opening, text) if text.startswith(opening.rstrip()) else spans[0][0]
    if is_prompted_not_to_think(prompt, answer) and not (head + text[start:]).startswith(prompt):
        head = prompt
    joined, shift = head + text[start:], len(head) - start
    first = len(prompt) if joined.startswith(prompt) else len(head)
    return joined, [(max(a + shift, first), b + shift) for a, b in spans if b + shift > first]
