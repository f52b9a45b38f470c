"""Reading conversations, packing them into rows, and having the target write them."""

from .read import read_conversations

__all__ = ["read_conversations"]
