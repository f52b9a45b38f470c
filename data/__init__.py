"""Conversations: reading them, having the target write them, and packing them into rows of tokens.

reading    files.py -> layouts.py -> read.py
writing    write.py -> invent.py, jobs.py, server.py -> folder.py, kept.py
tokens     template.py -> answers.py -> render.py -> loops.py, split.py -> pack.py
"""

from data.read import read_conversations

__all__ = ["read_conversations"]
