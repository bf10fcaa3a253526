"""Messages to render, from which to learn a chat template's ways: nothing else declares them."""

from typing import Any

MARK = "7f3a9c1e5d2b8064"
"""Text to look for in a rendering. No dataset holds it."""

QUESTION = {"role": "user", "content": "a51c0e7d"}
ANSWER = {"role": "assistant", "content": "b62d1f8e"}

_CALL_ID = "a1b2c3d4e"  # Mistral's template demands nine characters.
ARGUMENTS = {"word": MARK}
CALL: dict[str, Any] = {
    "id": _CALL_ID,
    "type": "function",
    "function": {"name": "look_up", "arguments": ARGUMENTS},
}
RESULT = {"role": "tool", "name": "look_up", "tool_call_id": _CALL_ID, "content": "c73e2a9f"}
TOOL = {
    "type": "function",
    "function": {
        "name": MARK,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}
