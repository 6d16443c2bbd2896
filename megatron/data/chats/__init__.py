"""Conversations for fine-tuning: from the files that people have to token ids and targets."""

from megatron.data.chats.dataset import Chats, load_chats
from megatron.data.chats.encoding import Conversation, closing_token_id, encode_prompt
from megatron.data.chats.previews import preview
from megatron.data.chats.template import chat_tokenizer

__all__ = ["Chats", "Conversation", "chat_tokenizer", "closing_token_id", "encode_prompt", "load_chats", "preview"]
