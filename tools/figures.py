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
from model import block_mask, load_models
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
    text, colours = "".join(part for part, _ in parts), [colour for part, colour in parts for _ in part]
    lines: list[str] = []
    for line in re.finditer(rf"(.{{0,{COLUMNS}}})(?:\s|$)", text):
        runs = [(colour, list(places)) for colour, places in groupby(range(*line.span(1)), colours.__getitem__)]
        spans = "".join(f'<tspan fill="{colour}">{escape(text[at[0] : at[-1] + 1])}</tspan>' for colour, at in runs)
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


def main(settings: Settings) -> None:
    target, [drafter] = load_models([settings.drafter or str(BUNDLED)], None)
    decode = target.tokenizer.decode
    prompt = encode_prompt(target.tokenizer, [{"role": "user", "content": EXAMPLE}])
    rounds = list(generate(target, drafter, prompt, 256, tree_budget=16))
    answer = sum(rounds, [])
    footer = f"{len(answer)} tokens in {len(rounds)} passes: tau {len(answer) / len(rounds):.2f}"
    texts = list(stream_text(target, rounds))
    Path(picture).write_text(svg(texts, footer), encoding="utf-8")

    blocks = torch.tensor([[3], [8]]) + torch.arange(4)
    for causal, window in ((False, None), (True, 4)):
        for row in block_mask(torch.arange(10), blocks, torch.tensor([0, 5]), causal, window):
            print(*("#" if sees else "." for sees in row))
        print()

    written = len(sum(rounds[:4], []))
    proposer = make_method(target, drafter, "all", 12)
    proposer.prepare()
    proposer.start(prompt + answer[:written], target.prefill(prompt + answer[: written - 1], proposer.layer_ids)[1])
    tree = next_tree(proposer, answer[written - 1], max_depth=12)
    path = tree.walk(lambda node: answer[written + [0, *tree.depths][node]])
    names = [
        f"{decode(token)!r}{' *' * (node in path)}" for node, token in enumerate([answer[written - 1], *tree.tokens])
    ]
    print(
        f"{decode(answer[:written])!r}, then {decode(answer[written : written + len(path)])!r}\n{branches(tree, names)}"
    )


if __name__ == "__main__":
    configurator.run(main, globals())
