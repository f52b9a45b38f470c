"""Prompt in, text out: the target's own text, sooner.

python sample.py                                   # the drafter in out/, or else the bundled one
python sample.py --prompt="Why is the sky blue?" --temperature=0.7 --seed=1
python sample.py --chat --system="Answer briefly."  # a conversation; Ctrl-D ends it
cat notes.txt | python sample.py
python sample.py --target=Qwen/Qwen3-8B --drafter=z-lab/Qwen3-8B-DFlash-b16
python sample.py --target=openai-community/gpt2 --method=lookup     # needs no drafter

On a terminal, the colour changes with each pass of the target.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import configurator
from checkpoint.locate import default_drafter
from common.messages import Refusal, escape_controls, refusing, say
from configurator import Settings
from data.render import encode_prompt
from ddtree import check_budget, generate, needs_drafter
from model import Drafter, load_models
from target import Target, stream_text
from target.sampling import check_sampling

# the models
drafter: str | None = None  # a folder or a hub name; by default the one in out_dir
target: str | None = None  # by default the one that the drafter was trained for
out_dir = "out"  # where train.py left its drafter
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
graphs = True  # on CUDA, replay each round as CUDA graphs; turn this off to step through a layer
compile = False  # also compile one layer of each kind, once for each size of tree
# the prompt
prompt: str | None = None  # by default standard input, or else an example
prompt_file: str | None = None  # a UTF-8 file to read it from
system: str | None = None  # the system prompt
chat = False  # take each line of standard input as the next turn
thinking = False  # let a reasoning model think first
# the text
max_new_tokens = 256  # the longest answer
temperature = 0.0  # 0 is greedy
top_k = 0  # sample among this many best tokens; 0 for all
top_p = 1.0  # and among the best that make up this much probability
min_p: float | None = None  # and among those that have this share of the best one's probability
stop_strings: str | list[str] | None = None  # end the answer with the token that completes one of these
seed: int | None = None  # repeats a sample, under any method and budget
# the speed
method = "all"  # all, conditioned, ddtree, chain, lookup or plain
tree_budget: int | str = "auto"  # nodes a round; auto sizes each tree for this machine
block_size: int | None = None  # lower than the drafter's own, to draft less


EXAMPLE = "A baker makes 12 trays of 8 rolls and sells 70 of the rolls. How many rolls are left?"
COLOURS = (36, 33, 35, 32)  # cyan, yellow, magenta, green


def first_turn(prompt: str | None, prompt_file: str | None, chat: bool) -> str | None:
    """From the setting, the file or standard input. If none of them has one, an example."""
    if prompt is not None and prompt_file is not None:
        raise Refusal("prompt and prompt_file are both set: give one of them")
    text = prompt
    if text is None and (prompt_file or not chat):
        try:
            with (
                refusing("check prompt_file"),
                open(prompt_file or sys.stdin.fileno(), encoding="utf-8-sig", closefd=bool(prompt_file)) as file,
            ):
                text = "" if file.isatty() else file.read()
        except UnicodeError as error:
            raise Refusal(f"{prompt_file or 'standard input'} is not UTF-8 ({error}): save it as UTF-8") from None
        text = (text if text or prompt_file else EXAMPLE).rstrip("\n")
    if text is not None and not text.strip():
        raise Refusal("the prompt is empty: give some text with --prompt, --prompt_file or standard input")
    return text


def turns(first: str | None, chat: bool) -> Iterator[str]:
    if first:
        yield first
    while chat:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def show(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, on a terminal in the next colour. Returns the whole text."""
    text = ""
    for piece, colour in zip(pieces, cycle(COLOURS)):
        text += piece
        if sys.stdout.isatty():
            piece = f"\033[{colour}m{escape_controls(piece)}\033[0m"
        print(piece, end="", flush=True)
    print(flush=True)
    return text


def answer(target: Target, drafter: Drafter | None, ids: list[int], options: dict[str, Any]) -> str:
    """Print the answer as it comes, and then its speed."""
    gains: list[int] = []
    generated = generate(target, drafter, ids, max_new_tokens, temperature, **options)

    def rounds() -> Iterator[list[int]]:
        for tokens in generated:
            gains.append(len(tokens))
            yield tokens

    start = time.perf_counter()
    text = show(stream_text(target, rounds()))
    tokens, passes, seconds = sum(gains), len(gains), time.perf_counter() - start
    say(f"{tokens} tokens in {passes} passes: tau {tokens / max(passes, 1):.2f}, {tokens / seconds:.1f} tokens/s")
    return text


def main(settings: Settings) -> None:
    check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
    check_budget(tree_budget)
    drafts, first = needs_drafter(method), first_turn(prompt, prompt_file, chat)
    folders = [settings.drafter or default_drafter(out_dir)] if drafts or not settings.target else []
    target, drafters = load_models(folders, settings.target, device, dtype, compile, graphs)
    drafter = drafters[0] if drafts else None

    how: dict[str, Any] = dict(tree_budget=tree_budget, method=method, block_size=block_size)
    list(generate(target, drafter, target.tokenizer.encode(EXAMPLE)[:8], 3, **how))  # so that set-up is not timed
    options = how | dict(top_k=top_k, top_p=top_p, min_p=min_p, stop_strings=stop_strings, seed=seed)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn in turns(first, chat):
        messages.append({"role": "user", "content": turn})
        ids = encode_prompt(target.tokenizer, messages, thinking=thinking)
        messages.append({"role": "assistant", "content": answer(target, drafter, ids, options)})


if __name__ == "__main__":
    configurator.run(main, globals())
