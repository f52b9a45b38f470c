"""Reading conversations, packing them into rows, and having the target write them."""

from data.read import read_conversations

__all__ = ["read_conversations"]
