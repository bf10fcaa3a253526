"""The tokens with which a model ends its turn under one chat template."""

import re

from scale_bema.data.chat import ChatFormat
from scale_bema.data.dialect import REASONING_KEYS
from scale_bema.data.messages import Message
from scale_bema.data.samples import ANSWER, MARK, QUESTION, RESULT
from scale_bema.data.tokenization import RowText


class TurnEnds:
    """Tells an end of turn from other added tokens, such as `</tool_call>`, by rendering samples.

    Some templates, such as GLM's, close no turn: the model stops by opening the next speaker's.
    """

    def __init__(self, chat: ChatFormat, eos: str, sample_call: Message | None) -> None:
        self._chat, self._eos = chat, eos
        self._token = re.compile(rf"\s*({'|'.join(map(re.escape, chat.stops))})")

        alone = chat.try_render([QUESTION, ANSWER])
        self._unclosed = alone.rstrip().endswith(ANSWER["content"])
        last, _ = self._closing(alone)
        earlier, opener = self._closing(chat.try_render([QUESTION, ANSWER, QUESTION]))
        self._ends = tuple(filter(None, (eos, last, earlier)))
        self._after_call = self._call_end(sample_call, opener) if sample_call else ""
        self._ends += (self._after_call,) if self._after_call else ()

        # gpt-oss closes earlier answers with the token that also closes its reasoning.
        reasoned = chat.try_render([QUESTION, ANSWER | dict.fromkeys(REASONING_KEYS, MARK)])
        within = reasoned.partition(MARK)[2].partition(ANSWER["content"])[0]
        self.stop_tokens = [token for token in self._ends if token not in within]
        """Those at which generation must stop."""

    def end_spans(self, row: RowText, turns: list[Message]) -> RowText:
        """`row` with each of the `turns` trained up to the token that ends it, and no further."""
        text, spans = row.text, []
        for index, (start, end) in enumerate(row.spans):
            end = self._past_token(text, end)
            following = self._token.match(text, end)
            if following and following[1] in self._ends and not self._is_ended(text[start:end]):
                end = following.end()
            if self._after_call and not self._chat.has_tags and "tool_calls" in turns[index]:
                # What opens the tool's result is written by the program that runs the tool.
                before, token, rest = text[start:end].rpartition(self._after_call)
                end = start + len(before + token) if token and rest.strip() else end
            spans.append((start, end))
        start, end = spans[-1]
        # The last turn has no next speaker, whose token might have been the one to end it.
        closing = self._eos if self._unclosed else ""
        closing = (self._after_call or closing) if "tool_calls" in turns[-1] else closing
        last = text[start:end]
        if not (text[end:].strip() or closing in last or self._is_ended(last)):
            text = text[:end] + closing
            spans[-1] = start, len(text)
        return row._replace(text=text, spans=spans)

    def _is_ended(self, turn: str) -> bool:
        return turn.rstrip().endswith(self._ends)

    def _past_token(self, text: str, position: int) -> int:
        """`position`, or the end of the added token that it lies in."""
        reach = len(self._chat.stops[0])  # The longest.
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
        alone = self._chat.try_render([QUESTION, call]).partition(MARK)[2].rstrip()
        answered = self._chat.try_render([QUESTION, call, RESULT])
        between = answered.partition(MARK)[2].partition(RESULT["content"])[0]
        if usual := [token for token in self._token.findall(between) if token in self._ends]:
            return usual[0]
        following, _ = self._leading_tokens(between.removeprefix(alone))
        # A token that opens only a tool's result hands over to the tool. Tags know better.
        if following and (self._unclosed or (following != opener and not self._chat.has_tags)):
            return following
        return next((token for token in self._chat.stops if alone.endswith(token)), "")
