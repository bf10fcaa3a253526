"""Rewrites a conversation in the terms that one chat template understands."""

import json
import re
from itertools import product
from typing import Any, NamedTuple

from scale_bema.data.chat import ChatFormat
from scale_bema.data.messages import Message
from scale_bema.data.samples import ANSWER, ARGUMENTS, CALL, MARK, QUESTION
from scale_bema.data.tool_calls import arguments_of, function_of, read_calls

CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT's roles for an assistant's turn whose content is a call, or a list of calls."""
RESULT_ROLES = "observation function function_response tool_response tool_result ipython"
STANDARD_ROLES = {"developer": "system"} | dict.fromkeys(RESULT_ROLES.split(), "tool")

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK, END_THINK = "<think>", "</think>"
HIDDEN_END_THINK = "</th\ue000nk>"
"""Stands for `</think>` while a template runs. It is as long, so that no position moves."""


class CallStyle(NamedTuple):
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
        return (call if "function" in call else call | {"type": "function"}) | {
            "function": function
        }


class Dialect:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        # Templates spell 'function' as a key of calls, not as a role.
        spelled = set(re.findall(r"""["'](\w+)["']""", chat.template)) - {"function"}
        self._roles = {role: to for role, to in STANDARD_ROLES.items() if role not in spelled}

        turn = ANSWER | {"content": "", "tool_calls": [CALL]}
        styles = map(CallStyle._make, product((False, True), ("", None), (True, False)))
        self._styles = [style for style in styles if self._writes_as_json(style.write(turn))]
        self.sample_call = self._styles[0].write(turn) if self._styles else None
        """An assistant's turn that calls a tool, if the template can write one."""

        keys = (key for key in REASONING_KEYS if MARK in self._sample(ANSWER | {key: MARK}))
        self._reasoning_key = next(keys, None)
        text = self._sample(ANSWER | {"content": f"{THINK}{MARK}{END_THINK}{ANSWER['content']}"})
        _, _, answer = text.partition(QUESTION["content"])
        self._strips_reasoning = bool(answer) and MARK not in answer and END_THINK not in answer
        self._adds_own_reasoning = answer.count(END_THINK) > 1

    def translate(self, where: str, messages: list[Message], context: int) -> dict[int, Message]:
        """The turns, by the index of the first message of each.

        A call that is a message of its own joins the assistant's turn before it, unless only one
        of them is to get a loss. `HIDDEN_END_THINK` may appear in the turns' rendering.
        """
        turns: dict[int, Message] = {}
        last = 0
        for index, message in enumerate(messages):
            turn = self._with_known_role(message, f"{where}, message {index + 1}")
            if (
                message["role"] in CALL_ROLES
                and index not in (0, context)
                and _continues(turns[last], turn)
            ):
                turns[last] = _joined(turns[last], turn)
            else:
                last, turns[index] = index, turn
        last_question = max((i for i, m in turns.items() if m["role"] == "user"), default=-1)
        for index, turn in turns.items():
            if turn["role"] == "assistant":
                turns[index] = self._with_calls(self._with_reasoning(turn, index > last_question))
        return turns

    def _sample(self, answer: Message) -> str:
        return self._chat.try_render([QUESTION, answer])

    def _writes_as_json(self, turn: Message) -> bool:
        """False too for a template that expects text, and prints an object as Python does."""
        text = self._sample(turn)
        return MARK in text and repr(ARGUMENTS) not in text

    def _with_known_role(self, message: Message, where: str) -> Message:
        role = message["role"]
        if role not in CALL_ROLES:
            return message | {"role": self._roles.get(role, role)}
        if not self._styles:  # Then the call's JSON is the answer.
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

    def _with_reasoning(self, turn: Message, is_current: bool) -> Message:
        """Earlier turns' reasoning is left to the template: in use, the model sees it stripped."""
        reasoning, content = separate_reasoning(turn), turn["content"]
        if self._reasoning_key:
            if self._adds_own_reasoning and END_THINK in content and not reasoning:
                thought, _, answer = content.partition(END_THINK)
                reasoning, content = thought.replace(THINK, "", 1).strip(), answer.lstrip("\n")
            beside = {self._reasoning_key: reasoning} if reasoning else {}
            return turn | {"content": content} | beside
        if not (self._strips_reasoning and is_current):
            return turn
        if reasoning and END_THINK not in content:
            content = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
        elif END_THINK in content and THINK not in content:  # The generation prompt had it.
            content = f"{THINK}\n{content}"
        return turn | {"content": content.replace(END_THINK, HIDDEN_END_THINK)}


def _continues(turn: Message, call: Message) -> bool:
    return turn["role"] == "assistant" and (turn.get("weight") == 0) == (call.get("weight") == 0)


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    for key in ("content", *REASONING_KEYS):
        if texts := [str(turn[key]) for turn in (first, second) if turn.get(key)]:
            joined[key] = "\n".join(texts)
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined | {"tool_calls": calls} if calls else joined


def separate_reasoning(turn: Message) -> str:
    """The reasoning that a turn holds beside its content."""
    values = (turn.get(key) for key in REASONING_KEYS)
    return next((value for value in values if value and isinstance(value, str)), "")
