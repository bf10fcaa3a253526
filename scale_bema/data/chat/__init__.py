"""Renders a conversation with a chat template, and finds the answers, which get the loss.

`messages` reads any dataset's layout, and `dialect` adapts the result to one template. Then
`ConversationFormat` renders it, and `answers` finds each answer in the rendered text.
"""

from scale_bema.data.chat.conversation import ConversationFormat

__all__ = ["ConversationFormat"]
