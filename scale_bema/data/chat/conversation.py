"""Renders a conversation into training texts, and refuses it if the template drops a part of it."""

from bisect import bisect_left
from typing import Any, NamedTuple

from scale_bema.data.chat.answers import ChatSplitter
from scale_bema.data.chat.dialect import END_THINK, Dialect
from scale_bema.data.chat.messages import (
    Message,
    arguments_of,
    function_of,
    is_masked,
    separate_reasoning,
)
from scale_bema.data.chat.template import (
    ANSWER,
    MARK,
    QUESTION,
    SYSTEM,
    TOOL,
    ChatTemplate,
    Tools,
    TurnEnds,
)
from scale_bema.data.rows import show, show_keys
from scale_bema.data.tokenization import RowText, count_tokens
from scale_bema.errors import InputError

USUAL_ROLES = {"system", "user", "assistant", "tool"}


class _Frame(NamedTuple):
    """What a template writes around the answer of a single exchange.

    After the question come `header`, `opening`, the answer, `closing` and `rest`. The loss falls on
    `opening`, the answer and `closing`.
    """

    header: str
    opening: str
    closing: str
    rest: str


class ConversationFormat:
    """One chat template with one set of variables. Building it renders dozens of samples."""

    def __init__(self, tokenizer: Any, with_tools: bool, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = template = ChatTemplate(tokenizer, with_tools, variables)
        self._dialect = Dialect(template)
        self._ends = TurnEnds(template, tokenizer, self._dialect.sample_call)
        self.stop_tokens = self._ends.stop_tokens
        self._takes_tools = MARK in template.try_render([QUESTION], [TOOL], prompted=True)
        exchanges = [QUESTION, ANSWER], [SYSTEM, QUESTION, ANSWER]
        self._frames = {_roles(exchange): self._frame(exchange) for exchange in exchanges}

    def format(
        self, where: str, messages: list[Message], tools: Tools, max_length: int | None
    ) -> list[RowText]:
        """A text for each example. Turns beyond `max_length` tokens may be skipped."""
        if not tools and (row := self._one_exchange(where, messages)):
            return [row]
        by_number = self._dialect.translate(where, messages)
        try:
            return self._format(where, list(by_number.values()), list(by_number), tools, max_length)
        except InputError as error:
            # A template's own error seldom names the role that caused it.
            unusual = sorted({turn["role"] for turn in by_number.values()} - USUAL_ROLES)
            hint = f" (Unusual roles here: {show_keys(unusual)}.)" if unusual else ""
            raise InputError(f"{where}: {error}{hint}") from error

    def _format(
        self,
        where: str,
        messages: list[Message],
        numbers: list[int],
        tools: Tools,
        max_length: int | None,
    ) -> list[RowText]:
        answers = [turn for turn, message in enumerate(messages) if _is_trained(message)]
        if not answers:
            return [RowText(where, "", [])]
        self._require_roles_and_tools(messages, tools)
        skipped = False
        if max_length and (cut := self._turn_beyond(max_length, messages[: answers[-1]], tools)):
            # Later turns would be cut off anyway, so they are not rendered. One answer is kept in
            # their place, so that the text is still too long and the row counts as truncated.
            kept = bisect_left(answers, cut)
            following, skipped = answers[kept], kept + 1 < len(answers)
            messages = [*messages[:cut], messages[following]]
            numbers, answers = [*numbers[:cut], numbers[following]], [*answers[:kept], cut]

        splitter = ChatSplitter(self._template, self._dialect, self._ends, messages, numbers, tools)
        texts, start = [], 0
        for text, spans, turns in splitter.examples(answers):
            self._require_inputs(messages[: turns[-1]], numbers, tools, start)
            start = turns[-1]
            calls = (call for turn in turns for call in messages[turn].get("tool_calls", ()))
            as_text = any(isinstance(arguments_of(call), str) for call in calls)
            texts.append(
                RowText(
                    where,
                    text,
                    spans,
                    templated=not self._template.is_fallback,
                    remarks=("text arguments",) if as_text else (),
                    skipped=skipped and start == answers[-1],
                )
            )
        return texts

    def _frame(self, exchange: list[Message]) -> _Frame | None:
        """None unless the sample gives a single span, in text that the template wrote unchanged."""
        try:
            (row,) = self._format("", exchange, [0] * len(exchange), None, None)
        except InputError:
            return None
        if len(row.spans) > 1 or row.text != self._template.render(exchange):
            return None
        (start, end), asked = row.spans[0], row.text.rfind(QUESTION["content"])
        opening, _, closing = row.text[start:end].partition(ANSWER["content"])
        header = row.text[asked + len(QUESTION["content"]) : start]
        return _Frame(header, opening, closing, row.text[end:])

    def _one_exchange(self, where: str, messages: list[Message]) -> RowText | None:
        """A fast path for one question and its answer, with one rendering instead of four."""
        frame = self._frames.get(_roles(messages))
        if not frame or any(len(message) > 2 for message in messages):  # Beyond role and content.
            return None
        content = messages[-1]["content"]
        if not content.strip() or END_THINK in content or self._ends.ends_with_token(content):
            return None
        text = self._template.try_render(messages)
        for written in (content, content.strip()):
            trained = frame.opening + written + frame.closing
            if text.endswith(frame.header + trained + frame.rest):
                end = len(text) - len(frame.rest)
                spans = [(end - len(trained), end)]
                return RowText(where, text, spans, templated=not self._template.is_fallback)
        return None

    def _turn_beyond(self, max_length: int, messages: list[Message], tools: Tools) -> int | None:
        """An assistant's turn whose prompt, like all later ones, has over `max_length` tokens."""
        characters, enough = 0, float(max_length)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant" and characters > enough:
                # A later question can shorten the text so far, by stripping earlier reasoning.
                asks_again = any(later["role"] == "user" for later in messages[turn:])
                sample = [*messages[:turn], ANSWER, *[QUESTION] * asks_again]
                text = self._template.try_render(sample, tools).rpartition(ANSWER["content"])[0]
                tokens = count_tokens(self._tokenizer, text, up_to=max_length)
                if tokens > max_length:
                    return turn
                # Counting is slow, so the next count waits until the text may be long enough.
                shortfall = max_length / max(tokens, 1)
                enough = characters * min(max(shortfall, 1.25), 2)
            characters += len(str(message))  # The keys roughly count for the template's own text.
        return None

    def _require_roles_and_tools(self, messages: list[Message], tools: Tools) -> None:
        if dropped := self._template.dropped_roles:
            raise InputError(
                f"the chat template leaves out the content of the {dropped[0]}'s turns."
            )
        if not tools or self._takes_tools:
            return
        prompt = self._template.try_render([QUESTION], tools, prompted=True)
        if prompt and prompt == self._template.try_render([QUESTION], prompted=True):
            # Some datasets also describe the tools in the system prompt.
            given = "\n".join(m["content"] for m in messages if m["role"] in ("system", "user"))
            names = (function_of(t).get("name") if isinstance(t, dict) else t for t in tools)
            if not all(str(name) in given for name in names):
                raise InputError(
                    "the chat template leaves out the 'tools'. Describe them in the system "
                    "message, or use a tokenizer whose template takes tools."
                )

    def _require_inputs(
        self, messages: list[Message], numbers: list[int], tools: Tools, start: int
    ) -> None:
        """Refuse a template that drops a system message or a tool's result, from turn `start` on.

        The model would learn to make up what its prompt lacks.
        """
        marks: dict[int, str] = {}
        needs_results = True
        for turn in reversed(range(start, len(messages))):
            role, content = messages[turn]["role"], messages[turn]["content"]
            if role == "assistant":  # Results may be dropped if their answer gets no loss.
                needs_results = _is_trained(messages[turn])
            elif role != "user" and (role != "tool" or needs_results) and content.strip():
                marks[turn] = f"{MARK}{turn}{MARK}"
        if not marks:
            return
        marked = [m | {"content": marks[i]} if i in marks else m for i, m in enumerate(messages)]
        text = self._template.try_render(marked, tools, prompted=True)
        found = set(text.split(MARK)[1::2])
        for turn in reversed(marks):
            if text and str(turn) not in found:
                raise InputError(
                    f"the chat template leaves out message {numbers[turn]}, whose role is "
                    f"{show(messages[turn]['role'])}. Move it into a user's turn, or remove it."
                )


def _roles(messages: list[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in messages)


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant" or is_masked(message):
        return False
    return bool(
        "tool_calls" in message or message["content"].strip() or separate_reasoning(message)
    )
