"""From a conversation to the text that a chat template makes of it, with a loss on the answers.

nested         lists and objects, recovered from CSV cells and Arrow
messages       the layouts that datasets use -> OpenAI's layout
template       runs a chat template, and finds the tokens with which it ends a turn
dialect        rewrites roles, tool calls and reasoning into what one template understands
answers        finds each answer in the rendered text, and divides a chat into examples
conversation   `ConversationFormat`, which puts these together
"""

from scale_bema.data.chat.conversation import ConversationFormat

__all__ = ["ConversationFormat"]
