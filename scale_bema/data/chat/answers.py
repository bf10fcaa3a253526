"""Divides a chat into examples, so that each answer is trained after its inference prompt.

Templates rewrite history: they strip earlier reasoning, or move the system prompt into the last
user turn. So the rendering of a whole chat may show an earlier answer in a form that the model
never writes, or after a prompt that it never gets.

So a chat is split from its end. An example ends with one answer, and also trains the answers before
it as long as each is *intact* there: complete, and preceded by its own prompt. The first answer
that is not intact ends another example. Most chats make one example.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import accumulate
from typing import NamedTuple

from scale_bema.data.chat.dialect import END_THINK, HIDDEN_END_THINK, Dialect
from scale_bema.data.chat.messages import Message, function_of, separate_reasoning
from scale_bema.data.chat.template import (
    MARK,
    QUESTION,
    ChatTemplate,
    TextAndSpans,
    Tools,
    TurnEnds,
)
from scale_bema.data.rows import MAX_ROW_CHARACTERS, show
from scale_bema.data.tokenization import Span, common_prefix_len
from scale_bema.errors import InputError

MARKED_ANSWER = {"role": "assistant", "content": MARK}
# Tags such as <think> and [THINK], which a template may rewrite while it keeps what they enclose.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")

# A generation prompt may end with a "thinking switch": it opens the reasoning, or closes it at once
# so that the model does not reason.
_OPEN = r"(?:<[^<>/]*think[^<>/]*>|\[THINK\]|<\|channel>thought)\s*"
_CLOSE = r"(?:</[^<>]*think[^<>]*>|\[/THINK\]|<channel\|>)\s*"
THINKING_SWITCH = re.compile(rf"(?:{_OPEN})?(?P<off>{_CLOSE})?\Z")

# An excerpt (see `_skippable_messages`) that leaves out fewer messages than this saves no time.
MIN_LEFT_OUT = 8
# With an example for each answer, the text grows with the square of a chat's length.
MAX_CHARACTERS = 16 * MAX_ROW_CHARACTERS
DIGITS = re.compile(r"\d+")


class ChatExample(NamedTuple):
    text: str
    spans: list[Span]
    turns: list[int]
    """The indices of the messages that get a loss, in order."""


class ChatSplitter:
    """Splits one chat. `numbers` has each message's number in the user's file, for errors."""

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

    def examples(self, answers: list[int]) -> list[ChatExample]:
        """Examples that together train each of the messages with the indices `answers` once."""
        examples, characters = [], 0
        remaining, stop = list(answers), len(self._messages)
        while remaining:
            last = remaining.pop()
            history = self._prompt(last)
            text, spans = self._example_ending_at(last, history.text, stop)
            earlier = dict(self._earlier_answers(text, history, reversed(remaining)))
            del remaining[len(remaining) - len(earlier) :]
            earlier_spans = sorted(span for each in earlier.values() for span in each)
            history.require_calls(list(earlier), earlier_spans)
            text = text.replace(HIDDEN_END_THINK, END_THINK)
            examples.append(ChatExample(text, earlier_spans + spans, [*reversed(earlier), last]))
            stop = remaining[-1] + 1 if remaining else 0
            characters += len(text)
            if characters > MAX_CHARACTERS:
                raise InputError(
                    "the chat template needs an example for each answer, and they have more than "
                    f"{MAX_CHARACTERS:,} characters. Split the conversation."
                )
        return examples[::-1]

    def _prompt(self, turn: int, left_out: int = 0) -> "_Rendering":
        """The prompt of `turn`. An excerpt omits `left_out` messages, from the first answer on."""
        first = self._first_answer
        messages = self._messages[:first] + self._messages[first + left_out : turn]
        return _Rendering(self._template, self._ends, messages, self._tools, prompted=True)

    def _example_ending_at(self, turn: int, prompt: str, stop: int) -> TextAndSpans:
        """An example's text and the spans of its last answer, from the messages before `stop`."""
        answer = self._dialect.with_reasoning_kept(self._messages[turn])
        messages = _replaced(self._messages[:stop], turn, answer)
        chat = _Rendering(self._template, self._ends, messages, self._tools)
        spans = chat.find(turn, prompt)
        if stop > turn + 1 and not self._is_intact(chat, turn, spans, prompt):
            return self._example_ending_at(turn, prompt, turn + 1)
        if not spans or self._follows_prompt(chat, turn, prompt):
            return chat.last_answer(turn, spans, prompt, self._numbers[turn])
        # The answer itself changes the text before it, as when the system prompt goes only into a
        # last user turn. So it is rendered after a sample question, and grafted onto its prompt.
        chat = _Rendering(self._template, self._ends, [QUESTION, answer], None)
        sample = self._template.render([QUESTION], prompted=True)
        text, spans = chat.last_answer(1, chat.find(1, sample), sample, self._numbers[turn])
        return _graft(prompt, answer, sample, text, spans)

    def _earlier_answers(
        self, text: str, history: "_Rendering", turns: Iterable[int]
    ) -> Iterator[tuple[int, list[Span]]]:
        """Each of `turns` with its spans in `text`, up to the first that is not intact there.

        `text` starts with `history`, and with the prompt of each answer yielded so far. So each
        answer is looked for in the prompt of the next answer, or in an excerpt of that prompt.
        """
        following, end = len(history.messages), _len_without_switch(history)
        prompt = history
        for turn in turns:
            # Try an excerpt first, and the whole prompt if the excerpt does not match `text`.
            for left_out in (self._skippable_messages(turn, following), 0):
                is_rendered = not left_out and len(prompt.messages) == following
                chat = prompt if is_rendered else self._prompt(following, left_out)
                prompt = self._prompt(turn, left_out)
                spans = chat.find(turn - left_out, prompt.text)
                if not self._is_intact(chat, turn - left_out, spans, prompt.text):
                    return
                shift = _offset_in_text(chat, spans, text, end) if left_out else 0
                if shift is not None:
                    yield turn, [(start + shift, stop + shift) for start, stop in spans]
                    following, end = turn, _len_without_switch(prompt) + shift
                    break

    def _skippable_messages(self, turn: int, following: int) -> int:
        """How many earlier messages an excerpt can omit and still render `turn` the same.

        Excerpts keep the time linear in the chat's length. An excerpt has the chat's start, and
        everything from the answer before `turn` on. A new user message may change how all turns
        since the previous one are rendered, so if one follows, the excerpt reaches back that far.
        """
        messages, start = self._messages, turn - 1
        if any(message["role"] == "user" for message in messages[turn:following]):
            while start > 0 and messages[start]["role"] != "user":
                start -= 1
        while start > 0 and messages[start]["role"] != "assistant":
            start -= 1
        return left_out if (left_out := start - self._first_answer) >= MIN_LEFT_OUT else 0

    def _is_intact(self, chat: "_Rendering", turn: int, spans: list[Span], prompt: str) -> bool:
        """Whether the answer is complete in `chat`, and follows its inference prompt."""
        is_there = bool(spans) and _is_complete(chat.messages[turn], chat.written(spans, prompt))
        return is_there and self._follows_prompt(chat, turn, prompt)

    def _follows_prompt(self, chat: "_Rendering", turn: int, prompt: str) -> bool:
        """Whether `chat.text` starts with the prompt.

        The text may lack the prompt's thinking switch if the template never writes this answer
        after that switch, as when the prompt forces `<think>` and the answer has no reasoning.
        """
        if chat.text.startswith(prompt.rstrip()):
            return True
        answer = chat.messages[turn]
        if not chat.text.startswith(_without_switch(prompt).rstrip()):
            return False
        if _is_prompted_not_to_think(prompt, answer):
            return False
        as_last = [*chat.messages[:turn], self._dialect.with_reasoning_kept(answer)]
        return not self._template.try_render(as_last, self._tools).startswith(prompt.rstrip())


class _Rendering:
    """The text of some messages, and where each answer is in it. `prompted` is as in `render`."""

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
        """The spans that the model writes in a turn. Empty if the template leaves the turn out."""
        if self._template.has_tags:
            parts = [self._ends.whole_turn(self.text, s) for s in self._tagged_parts(turn)]
            if parts and _thinking_switch(prompt)["off"] and _has_reasoning(self.messages[turn]):
                # With thinking off, the tags exclude the reasoning block, but this answer has one.
                parts[0] = min(parts[0][0], common_prefix_len(prompt, self.text)), parts[0][1]
            return _merged(parts)
        # Without generation tags, the turn is found by replacing it and comparing the texts.
        if not (span := self._changed_part(turn)):
            return []
        (start, end), calls = span, "tool_calls" in self.messages[turn]
        if prompt and self.text.startswith(prompt):
            if self._template.writes_after_prompt:
                start = min(start, len(prompt))
            if calls:  # gpt-oss drops earlier calls' reasoning once the mark replaces this call.
                start = max(start, len(prompt))
        span = self._ends.whole_turn(self.text, (start, end), calls)
        later = self._text_after_results(turn, span[1])
        return [span, self._ends.whole_turn(self.text, later)] if later else [span]

    def written(self, spans: list[Span], prompt: str) -> str:
        """All text of an answer, including any that generation tags leave without a loss."""
        if not spans:
            return ""
        return self.text[min(spans[0][0], common_prefix_len(prompt, self.text)) : spans[-1][1]]

    def last_answer(self, turn: int, spans: list[Span], prompt: str, number: int) -> TextAndSpans:
        """The text, and the spans of an example's last answer. Raises if part of that is lost."""
        answer, written = self.messages[turn], self.written(spans, prompt)
        self.require_calls([turn], spans)
        if spans and _is_complete(answer, written):
            return self._ends.close(self.text, spans, "tool_calls" in answer)
        if _is_complete({"content": answer["content"]}, written) and separate_reasoning(answer):
            lost, advice = "the reasoning", "Put it into the content, or remove it."
        elif "tool_calls" in answer:
            lost, advice = "the text beside the tool call", "Remove that text."
        else:
            lost, advice = "some of the content", "Remove what it strips, such as reasoning."
        raise InputError(f"the chat template leaves out {lost} of message {number}. {advice}")

    def require_calls(self, turns: list[int], spans: list[Span]) -> None:
        """Raise unless each tool call of `turns` lies in one of the sorted `spans`.

        A tool's name, such as `message`, may occur anywhere in the text. So the chat is rendered
        again with a mark after each call's name.
        """
        marked, names = list(self.messages), []
        for turn in (turn for turn in turns if "tool_calls" in marked[turn]):
            marked[turn] = deepcopy(marked[turn])
            for function in map(function_of, marked[turn]["tool_calls"]):
                names.append(function["name"])
                function["name"] += f"{MARK}{len(names) - 1}n"
        text = self._template.try_render(marked, self._tools, self._prompted) if names else ""
        pieces = re.split(rf"{MARK}(\d+)n", text)
        if "".join(pieces[::2]) != self.text:  # No calls, or the template tests tools' names.
            return
        # A place is inside a span if an odd number of edges lie before it.
        edges = [edge for span in spans for edge in span]
        places = zip(accumulate(map(len, pieces[::2])), map(int, pieces[1::2]), strict=False)
        found = {call for place, call in places if bisect_left(edges, place) % 2}
        if lost := [name for call, name in enumerate(names) if call not in found]:
            raise InputError(
                f"the chat template leaves out a call of the tool {show(lost[0])}. "
                "It may take no calls, only one in a turn, or none beside other content."
            )

    def _tagged_parts(self, turn: int) -> list[Span]:
        """The spans of one turn under generation tags. A turn may have several, or none."""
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
            marked = [*earlier, MARKED_ANSWER, *later]
            before, found, after = self._around_mark(marked, self._prompted)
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
        """The span of a calling turn's text if it follows the tools' results, as in Gemma 4."""
        message = self.messages[turn]
        if not ("tool_calls" in message and message["content"]):
            return None
        marked = _replaced(self.messages, turn, message | {"content": MARK})
        before, found, after = self._around_mark(marked, self._prompted)
        start, end = len(before), len(self.text) - common_prefix_len(after[::-1], self.text[::-1])
        is_later = found and call_end <= start < end and self.text.startswith(before)
        return (start, end) if is_later else None

    def _around_mark(self, messages: list[Message], prompted: bool = False) -> tuple[str, str, str]:
        return self._template.render(messages, self._tools, prompted).partition(MARK)


def _len_without_switch(prompt: _Rendering) -> int:
    """The part of a prompt that every example has. Some lack its thinking switch."""
    return len(_without_switch(prompt.text).rstrip())


def _offset_in_text(excerpt: _Rendering, spans: list[Span], text: str, end: int) -> int | None:
    """What to add to an excerpt's `spans` to get those in `text`, or None if the two differ.

    The excerpt's end corresponds to position `end` of `text`. Only numbers may differ after the
    answer, since some templates count the turns.
    """
    start, stop = spans[0][0], _len_without_switch(excerpt)
    answer, latest = excerpt.text[start : min(spans[-1][1], stop)], start + end - stop
    found = text.rfind(answer, max(latest - 64, 0), latest + len(answer))
    if found < 0 or DIGITS.sub("", text[found:end]) != DIGITS.sub("", excerpt.text[start:stop]):
        return None
    return found - start


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def _is_complete(answer: Message, text: str) -> bool:
    """Whether `text` has an answer's content, reasoning and calls, ignoring tags and spaces."""
    names = [function_of(call)["name"] for call in answer.get("tool_calls", ())]
    if any(text.count(name) < names.count(name) for name in set(names)):
        return False
    parts = [part for part in (answer["content"], separate_reasoning(answer)) if part]
    if all(part.strip() in text for part in parts):
        return True
    squeezed = "".join(TAG.sub("", text).split())
    return all("".join(TAG.sub("", part).split()) in squeezed for part in parts)


def _without_switch(prompt: str) -> str:
    return prompt[: _thinking_switch(prompt).start()]


def _is_prompted_not_to_think(prompt: str, answer: Message) -> bool:
    """Whether the prompt turns reasoning off, for an answer that indeed has none."""
    return bool(_thinking_switch(prompt)["off"]) and not _has_reasoning(answer)


def _has_reasoning(answer: Message) -> bool:
    return bool(separate_reasoning(answer)) or END_THINK in (answer["content"] or "")


def _thinking_switch(prompt: str) -> re.Match[str]:
    found = THINKING_SWITCH.search(prompt, max(len(prompt) - 80, 0))
    assert found  # The pattern also matches the empty text at the end.
    return found


def _graft(
    prompt: str, answer: Message, sample_prompt: str, text: str, spans: list[Span]
) -> TextAndSpans:
    """`text` with `prompt` in place of `sample_prompt`, and `spans` shifted to match."""
    opening, head = _without_switch(sample_prompt), _without_switch(prompt)
    start = common_prefix_len(opening, text) if text.startswith(opening.rstrip()) else spans[0][0]
    if _is_prompted_not_to_think(prompt, answer) and not (head + text[start:]).startswith(prompt):
        head = prompt
    joined, shift = head + text[start:], len(head) - start
    first = len(prompt) if joined.startswith(prompt) else len(head)
    return joined, [(max(a + shift, first), b + shift) for a, b in spans if b + shift > first]
