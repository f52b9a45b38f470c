"""The manual's figures, from a real run: an answer coloured by round, a block mask and a tree.

python -m tools.figures --picture=docs/rounds.svg
"""

import re
from html import escape
from itertools import cycle, groupby
from pathlib import Path

import torch

import configurator
from checkpoint.locate import BUNDLED
from configurator import Settings
from data.render import encode_prompt
from ddtree import Tree, generate, make_method, next_tree
from model import Drafter, block_mask, load_models
from sample import EXAMPLE
from target import stream_text

drafter: str | None = None  # by default the bundled one
picture = "rounds.svg"  # where the answer goes; the other two are printed

COLOURS = ("#56d4dd", "#e3b341", "#d2a8ff", "#7ee787")
COLUMNS = 100


def svg(rounds: list[str], footer: str) -> str:
    """A terminal in which each round's text has the next colour."""
    parts = [
        ("$ python sample.py --tree_budget=16\n", "#c9d1d9"),
        *zip(rounds, cycle(COLOURS)),
        (f"\n{footer}", "#8b949e"),
    ]
    text = "".join(part for part, _ in parts)
    colours = [colour for part, colour in parts for _ in part]  # of each character
    lines: list[str] = []
    for line in re.finditer(rf"(.{{0,{COLUMNS}}})(?:\s|$)", text):  # wraps at spaces
        spans = ""
        for colour, places in groupby(range(*line.span(1)), key=lambda place: colours[place]):
            characters = "".join(text[place] for place in places)
            spans += f'<tspan fill="{colour}">{escape(characters)}</tspan>'
        lines.append(f'<text x="16" y="{28 + 20 * len(lines)}" xml:space="preserve">{spans}</text>\n')
    frame = f'width="{32 + 8.5 * COLUMNS}" height="{4 + 20 * len(lines)}" font-family="monospace" font-size="14"'
    background = '<rect width="100%" height="100%" rx="6" fill="#0d1117"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n{background}\n{"".join(lines)}</svg>\n'


def branches(tree: Tree, names: list[str], node: int = 0, indent: str = "") -> str:
    children = [child for child, parent in enumerate(tree.parents, start=1) if parent == node]
    text = names[node] + "\n"
    for child in children:
        corner, below = ("└─ ", "   ") if child == children[-1] else ("├─ ", "│  ")
        text += indent + corner + branches(tree, names, child, indent + below)
    return text


def print_masks() -> None:
    """Two documents of five tokens with an anchor in each, under a full layer and under a sliding one."""
    blocks = torch.tensor([[3], [8]]) + torch.arange(4)
    for causal, window in ((False, None), (True, 4)):
        for row in block_mask(torch.arange(10), blocks, torch.tensor([0, 5]), causal, window):
            print(*("#" if sees else "." for sees in row))
        print()


def print_tree(drafter: Drafter, text: list[int], ahead: list[int]) -> None:
    """The tree that follows a text, with stars on the path that the target takes along `ahead`."""
    target = drafter.target
    decode = target.tokenizer.decode
    method = make_method(target, drafter, "all", 12)
    method.prepare()
    _, tapped = target.prefill(text[:-1], method.layer_ids)
    method.start(text, tapped)
    tree = next_tree(method, text[-1], max_depth=12)
    depths = [0, *tree.depths]
    path = tree.walk(lambda node: ahead[depths[node]])
    names = [repr(decode(token)) for token in (text[-1], *tree.tokens)]
    for node in path:
        names[node] += " *"
    print(f"{decode(text[-12:])!r}, then {decode(ahead[: len(path)])!r}\n{branches(tree, names)}")


def main(settings: Settings) -> None:
    target, [drafter] = load_models([settings.drafter or str(BUNDLED)], None)
    prompt = encode_prompt(target.tokenizer, [{"role": "user", "content": EXAMPLE}])
    rounds = list(generate(target, drafter, prompt, 256, tree_budget=16))
    answer = sum(rounds, [])
    footer = f"{len(answer)} tokens in {len(rounds)} passes: tau {len(answer) / len(rounds):.2f}"
    Path(picture).write_text(svg(list(stream_text(target, rounds)), footer), encoding="utf-8")
    print_masks()
    written = sum(map(len, rounds[:4]))
    print_tree(drafter, prompt + answer[:written], answer[written:])


if __name__ == "__main__":
    configurator.run(main, globals())
