"""The prompts that bench.py measures on."""

import random
from pathlib import Path
from typing import Any

from common.messages import Refusal
from data import read_conversations

BUILT_IN = {  # model-written
    "chat": ["How can I make a small flat feel bigger?", "Explain to a child why the seasons change."],
    "maths": [
        "A ferry carries 45 cars a trip and makes 6 trips a day. How many cars does it carry in 5 days?",
        "Noor reads 18 pages an hour. Her book has 270 pages and she has read 90. How many hours are left?",
    ],
    "code": ["Write a Python function that tests whether a year is a leap year.", "Write binary search in Python."],
}


def draw_prompts(data: str | None, prompts: int, categories: str | None, seed: int) -> list[tuple[Any, list[str]]]:
    """That many conversations from each file, each with the groups that it counts in."""
    if data is None:
        asked = [(group, text) for group, texts in BUILT_IN.items() for text in texts][:prompts]
        return [({"messages": [{"role": "user", "content": text}]}, [group]) for group, text in asked]
    drawn = []
    for path in data.split(","):
        wanted = categories and [None, *categories.split(",")]
        rows = [row for row in read_conversations(path) if not wanted or row.get("category") in wanted]
        if not rows:
            raise Refusal(f"{path} has no row in the categories {categories}: name others")
        for row in random.Random(seed).sample(rows, min(prompts, len(rows))):
            name = Path(path).stem
            drawn.append((row, [name, *([f"{name}: {row['category']}"] if "category" in row else [])]))
    return drawn
