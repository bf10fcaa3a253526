"""The tokens with which a model ends its turn under one chat template."""

import re
from typing import Any

from scale_bema.data.chat.dialect import REASONING_KEYS
from scale_bema.data.chat.messages import Message
from scale_bema.data.chat.template import ANSWER, MARK, QUESTION, RESULT, ChatTemplate
from scale_bema.data.tokenization import Span, stop_tokens

Marked = tuple[str, list[Span]]
"""A text, and the parts of it that get a loss."""


class TurnEnds:
    """Tells an end of turn from other added tokens, such as `</tool_call>`, by rendering samples.

    Some templates, such as GLM's, close no turn: the model stops by opening the next speaker's.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Any, sample_call: Message | None) -> None:
        self._template, self._eos = template, tokenizer.eos_token
        self._added = tuple(sorted(stop_tokens(tokenizer), key=len, reverse=True))
        added = "|".join(map(re.escape, self._added))
        self._token = re.compile(rf"\s*({added})")
        self._next_eos = re.compile(rf"\s*(?:{added})?{re.escape(self._eos)}")

        alone = template.try_render([QUESTION, ANSWER])
        self._unclosed = alone.rstrip().endswith(ANSWER["content"])
        last, _ = self._closing(alone)
        earlier, opener = self._closing(template.try_render([QUESTION, ANSWER, QUESTION]))
        self._ends = tuple(filter(None, (self._eos, last, earlier)))
        self._after_call = self._call_end(sample_call, opener) if sample_call else ""
        self._ends += (self._after_call,) if self._after_call else ()

        # gpt-oss closes earlier answers with the token that also closes its reasoning.
        reasoned = template.try_render([QUESTION, ANSWER | dict.fromkeys(REASONING_KEYS, MARK)])
        within = reasoned.partition(MARK)[2].partition(ANSWER["content"])[0]
        self.stop_tokens = [token for token in self._ends if token not in within]
        """Those at which generation must stop."""

    def whole_turn(self, text: str, span: Span, calls: bool = False) -> Span:
        """`span` up to the token that ends its turn, and no further: the model learns to stop."""
        start = span[0]
        end = self._past_token(text, self._past_closing(text, *span))
        following = self._token.match(text, end)
        if following and following[1] in self._ends and not self._is_ended(text[start:end]):
            end = following.end()
        if calls and self._after_call:
            # What opens the tool's result is written by the program that runs the tool.
            before, token, rest = text[start:end].rpartition(self._after_call)
            end = start + len(before + token) if token and rest.strip() else end
        return start, end

    def close(self, text: str, spans: list[Span], calls: bool) -> Marked:
        """Ends a last turn, which lacks the next speaker's token that might have ended it."""
        start, end = spans[-1]
        closing = self._after_call if calls else ""
        closing = closing or (self._eos if self._unclosed else "")
        if text[end:].strip() or closing in text[start:end] or self._is_ended(text[start:end]):
            return text, spans
        return text[:end] + closing, [*spans[:-1], (start, end + len(closing))]

    def ends_with_token(self, text: str) -> bool:
        return text.rstrip().endswith(self._added)

    def _past_closing(self, text: str, start: int, end: int) -> int:
        """`end`, moved past what the template writes to close an answer."""
        if eos := self._next_eos.match(text, end):
            return eos.end()
        if self.ends_with_token(text[start:end]):
            return end
        if token := self._token.match(text, end):
            return token.end()
        closing = "" if self._template.has_tags else self._template.answer_ending
        return end + len(closing) if text.startswith(closing, end) else end

    def _is_ended(self, turn: str) -> bool:
        return turn.rstrip().endswith(self._ends)

    def _past_token(self, text: str, position: int) -> int:
        """`position`, or the end of the added token that it lies in."""
        reach = len(self._added[0])  # The longest.
        near = self._token.finditer(text, max(position - reach, 0), position + reach)
        return next((t.end() for t in near if t.start(1) < position < t.end()), position)

    def _leading_tokens(self, text: str) -> list[str]:
        """The first two added tokens, if nothing but white space comes before. Else ""."""
        first = self._token.match(text)
        second = first and self._token.match(text, first.end())
        return [found[1] if found else "" for found in (first, second)]

    def _closing(self, sample: str) -> tuple[str, str]:
        """The token that closes a sample's answer, and the one that opens the next turn."""
        first, second = self._leading_tokens(sample.partition(ANSWER["content"])[2])
        return (second, "") if second == self._eos else (first, second)

    def _call_end(self, call: Message, opener: str) -> str:
        """The token after which the tool's result comes."""
        alone = self._template.try_render([QUESTION, call]).partition(MARK)[2].rstrip()
        answered = self._template.try_render([QUESTION, call, RESULT])
        between = answered.partition(MARK)[2].partition(RESULT["content"])[0]
        if usual := [token for token in self._token.findall(between) if token in self._ends]:
            return usual[0]
        following, _ = self._leading_tokens(between.removeprefix(alone))
        # A token that opens only a tool's result hands over to the tool. Tags know better.
        if following and (self._unclosed or (following != opener and not self._template.has_tags)):
            return following
        return next((token for token in self._added if alone.endswith(token)), "")
