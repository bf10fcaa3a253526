"""Shares a chat's answers out among examples, so that each follows the prompt it gets in use.

An example ends with an answer, and takes the answers before it for as long as each follows its own
prompt there and is whole. The first that does not ends the next example. Most chats make one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scale_bema.data.chat.answers import (
    Rendering,
    is_prompted_not_to_think,
    is_whole,
    replaced,
    without_switch,
)
from scale_bema.data.chat.dialect import END_THINK, HIDDEN_END_THINK, Dialect
from scale_bema.data.chat.messages import Message
from scale_bema.data.chat.template import QUESTION, ChatTemplate, Tools
from scale_bema.data.chat.turn_ends import Marked, TurnEnds
from scale_bema.data.rows import MAX_ROW_CHARACTERS
from scale_bema.data.tokenization import Span, common_prefix_len
from scale_bema.errors import InputError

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
