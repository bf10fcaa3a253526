"""From conversations as datasets store them to the text that a chat template makes of them."""

from scale_bema.data.chat.conversation import ConversationFormat
from scale_bema.data.chat.template import prints_the_date

__all__ = ["ConversationFormat", "prints_the_date"]
