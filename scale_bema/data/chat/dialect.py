"""Rewrites a conversation in the terms that one chat template understands.

Templates differ in their names for roles, in the form in which they take tool calls, and in where
they expect reasoning. Rendering sample messages shows which of these a template does.
"""

import json
import re
from itertools import product
from typing import Any, NamedTuple

from scale_bema.data.chat.messages import (
    CALL_ROLES,
    REASONING_KEYS,
    Message,
    arguments_of,
    function_of,
    is_masked,
    read_calls,
    separate_reasoning,
)
from scale_bema.data.chat.template import ANSWER, ARGUMENTS, CALL, MARK, QUESTION, ChatTemplate

RESULT_ROLES = "observation function function_response tool_response tool_result ipython"
STANDARD_ROLES = {"developer": "system"} | dict.fromkeys(RESULT_ROLES.split(), "tool")

THINK, END_THINK = "<think>", "</think>"
HIDDEN_END_THINK = "</th\ue000nk>"
"""Replaces `</think>` while a template runs. It has the same length, so that no span moves."""


class Dialect:
    """What one chat template expects of roles, tool calls and reasoning."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # A role that the template names is kept. 'function' there is a key of calls, not a role.
        spelled = set(re.findall(r"""["'](\w+)["']""", template.source)) - {"function"}
        self._roles = {role: to for role, to in STANDARD_ROLES.items() if role not in spelled}

        # Tool calls: try each way to pass one, and keep those that come out as JSON.
        turn = ANSWER | {"content": "", "tool_calls": [CALL]}
        styles = map(_CallStyle._make, product((False, True), ("", None), (True, False)))
        self._styles = [style for style in styles if self._writes_as_json(style.write(turn))]
        self.sample_call = self._styles[0].write(turn) if self._styles else None
        """An assistant's turn that calls a tool, if the template can write one."""

        # Reasoning: find the key that the template reads. If there is none, reasoning belongs in
        # the content if the template strips it from there, or opens it in the generation prompt.
        keys = (key for key in REASONING_KEYS if MARK in self._sample(ANSWER | {key: MARK}))
        self._reasoning_key = next(keys, None)
        text = self._sample(ANSWER | {"content": f"{THINK}{MARK}{END_THINK}{ANSWER['content']}"})
        _, _, answer = text.partition(QUESTION["content"])
        strips = bool(answer) and MARK not in answer and END_THINK not in answer
        opens = template.try_render([QUESTION], prompted=True).rstrip().endswith(THINK)
        opens = opens and END_THINK not in self._sample(ANSWER)
        self._reasons_in_content = (strips or opens) and not self._reasoning_key
        self._adds_own_reasoning = answer.count(END_THINK) > 1

    def translate(self, where: str, messages: list[Message]) -> dict[int, Message]:
        """The turns to give the template, keyed by the number of their first message in the row.

        A tool call that is a separate message is merged into the assistant's turn before it, unless
        only one of the two gets a loss.
        """
        turns: dict[int, Message] = {}
        last = 0
        for number, message in enumerate(messages, 1):
            turn = self._with_known_role(message, f"{where}, message {number}")
            follows_answer = last and turns[last]["role"] == "assistant"
            is_call = message["role"] in CALL_ROLES
            if is_call and follows_answer and is_masked(turns[last]) == is_masked(turn):
                turns[last] = _joined(turns[last], turn)
            else:
                last, turns[number] = number, turn
        for number, turn in turns.items():
            if turn["role"] == "assistant":
                turns[number] = self._with_calls(self._with_reasoning(turn))
        return turns

    def with_reasoning_kept(self, answer: Message) -> Message:
        """An example's last answer, with its reasoning hidden from a template that would strip it.

        The rendered text may then hold `HIDDEN_END_THINK`. Earlier answers are left to the
        template, because at inference the model sees them stripped too.
        """
        reasoning, content = separate_reasoning(answer), answer["content"] or ""
        if not (self._reasons_in_content and (reasoning or END_THINK in content)):
            return answer
        if END_THINK not in content:
            content = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
        elif THINK not in content:  # The generation prompt had the opening tag.
            content = f"{THINK}\n{content}"
        return answer | {"content": content.replace(END_THINK, HIDDEN_END_THINK)}

    def _sample(self, answer: Message) -> str:
        return self._template.try_render([QUESTION, answer])

    def _writes_as_json(self, turn: Message) -> bool:
        """Whether the call's arguments are rendered, and not as a Python dict's `repr`."""
        text = self._sample(turn)
        return MARK in text and repr(ARGUMENTS) not in text

    def _with_known_role(self, message: Message, where: str) -> Message:
        role = message["role"]
        if role not in CALL_ROLES:
            return message | {"role": self._roles.get(role, role)}
        if not self._styles:  # The template cannot write calls, so their JSON is the answer.
            return message | {"role": "assistant"}
        thought, mark, text = message["content"].rpartition(END_THINK)
        calls = [{"type": "function", "function": function_of(c)} for c in read_calls(text, where)]
        return message | {"role": "assistant", "content": thought + mark, "tool_calls": calls}

    def _with_calls(self, turn: Message) -> Message:
        if "tool_calls" not in turn or not self._styles:
            return turn
        best = self._styles[0]
        as_given = best._replace(nested="function" in turn["tool_calls"][0])
        return (as_given if as_given in self._styles else best).write(turn)

    def _with_reasoning(self, turn: Message) -> Message:
        if not self._reasoning_key:
            return turn
        reasoning, content = separate_reasoning(turn), turn["content"]
        if self._adds_own_reasoning and END_THINK in content and not reasoning:
            thought, _, answer = content.partition(END_THINK)
            reasoning, content = thought.replace(THINK, "", 1).strip(), answer.lstrip("\n")
        return turn | {"content": content} | ({self._reasoning_key: reasoning} if reasoning else {})


class _CallStyle(NamedTuple):
    """One way to hand a template a turn with tool calls."""

    arguments_as_text: bool
    empty_content: str | None
    nested: bool
    """Whether a call's name and arguments are under the key `function`."""

    def write(self, turn: Message) -> Message:
        calls = [self._call(call) for call in turn["tool_calls"]]
        return turn | {"content": turn["content"] or self.empty_content, "tool_calls": calls}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function, arguments = function_of(call), arguments_of(call)
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = function | {"arguments": arguments}
        if not self.nested:
            return {key: call[key] for key in call if key != "function"} | function
        outer = call if "function" in call else call | {"type": "function"}
        return outer | {"function": function}


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    for key in ("content", *REASONING_KEYS):
        if texts := [str(turn[key]) for turn in (first, second) if turn.get(key)]:
            joined[key] = "\n".join(texts)
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined | {"tool_calls": calls} if calls else joined
