"""Prompt in, text out: the target's own text, sooner.

python sample.py                                   # the drafter in out/, or else the bundled one
python sample.py --prompt="Why is the sky blue?" --temperature=0.7 --seed=1
python sample.py --chat --system="Answer briefly."  # a conversation; Ctrl-D ends it
cat notes.txt | python sample.py
python sample.py --target=Qwen/Qwen3-8B --drafter=z-lab/Qwen3-8B-DFlash-b16
python sample.py --target=openai-community/gpt2 --method=lookup     # needs no drafter

On a terminal, the colour changes with each pass of the target.
"""

import io
import random
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle, tee
from typing import Any

import configurator
from checkpoint.drafter import load_models
from checkpoint.locate import default_drafter
from common.messages import Refusal, escape_controls, refusing, say
from configurator import Settings
from data.files import NOT_UTF8
from data.render import encode_prompt, parse_answer
from ddtree import NO_BUDGET, check_budget, generate, needs_drafter
from evaluation.acceptance import USUAL_BUDGET, TextAlone, adds_nothing
from evaluation.scores import tau
from evaluation.settings import check_template_takes, unused_cutoffs
from model import Drafter
from target import Target, stream_text
from target.sampling import check_sampling

# the models
drafter: str | None = None  # a folder or a hub name; by default the one in out_dir
target: str | None = None  # by default the one that the drafter was trained for
out_dir = "out"  # where train.py left its drafter
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
kernel = True  # on a CPU, run the products and the tree pass in C (fast/kernel.c); False leaves them to PyTorch
graphs = True  # on CUDA, replay each round as CUDA graphs; turn this off to step through a layer
compile = False  # also compile one layer of each kind, once for each size of tree
# the prompt
prompt: str | None = None  # by default standard input, or else an example
prompt_file: str | None = None  # a UTF-8 file to read it from
system: str | None = None  # the system prompt
chat = False  # take each line of standard input as the next turn
thinking = False  # let a reasoning model think first, where its template has a switch for that
# the text
max_new_tokens = 256  # the longest answer
temperature = 0.0  # 0 is greedy
top_k: int | None = None  # sample among this many best tokens; 0 for all. These three default to the checkpoint's
top_p: float | None = None  # and among the best that make up this much probability
min_p: float | None = None  # and among those that have this share of the best one's probability
stop_strings: str | list[str] | None = None  # end the answer with the token that completes one of these
seed: int | None = None  # repeats a sample, under any method and budget
# the speed
method = "all"  # one of ddtree.METHODS: all, conditioned, ddtree, chain, lookup or plain
tree_budget: int | str = "auto"  # nodes a round; auto sizes each tree for this machine
block_size: int | None = None  # lower than the drafter's own, to draft less

EXAMPLE = "A baker makes 12 trays of 8 rolls and sells 70 of the rolls. How many rolls are left?"
COLOURS = (36, 33, 35, 32)  # cyan, yellow, magenta, green
MAX_PROMPT = 16_000_000  # characters, or some four million tokens


def main(settings: Settings) -> None:
    check_sampling(max_new_tokens, temperature, top_k, top_p, min_p)
    check_budget(tree_budget)
    settings.refuse_unused(unused_settings(settings))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    messages = [] if system is None else [{"role": "system", "content": checked(system, "system")}]
    first_prompt = read_first_prompt()

    folders = []
    if needs_drafter(method) or not settings.target:  # a drafter also names its target
        folders = [settings.drafter or default_drafter(out_dir)]
    target, drafters = load_models(folders, settings.target, device, dtype, compile, graphs, kernel)
    check_template_takes(settings, target.tokenizer)
    drafter = drafters[0] if needs_drafter(method) else None
    options: dict[str, Any] = dict(tree_budget=tree_budget, method=method, block_size=block_size)
    options |= dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    warm_up = target.tokenizer.encode(EXAMPLE)[:8]
    list(generate(target, drafter, warm_up, 3, **options))  # so that set-up is not timed

    for turn in user_turns(first_prompt):
        messages.append({"role": "user", "content": turn})
        ids = encode_prompt(target.tokenizer, messages, thinking=thinking, max_length=target.max_length)
        its_seed = random.getrandbits(63) if seed is None else seed
        if target.graphs:  # so that no CUDA graph is recorded against the clock
            from fast.rehearsal import rehearse

            rehearse(target, drafter, ids, max_new_tokens, **options)
        rounds = generate(target, drafter, ids, max_new_tokens, stop_strings=stop_strings, seed=its_seed, **options)
        answer, gains, seconds = show(target, rounds)
        report = f"{len(answer)} tokens in {len(gains)} passes: tau {len(answer) / max(len(gains), 1):.2f}"
        report += f", {len(answer) / seconds:.1f} tokens/s"
        if drafter and method == "all" and answer:
            report += beside_lookup(drafter, ids, answer, gains, its_seed)
        say(report)
        messages.append(parse_answer(target.tokenizer, ids, answer, target.stop_ids))


def unused_settings(settings: Settings) -> dict[str, str]:
    """The settings that others switch off, each with the reason."""
    unused = unused_cutoffs(settings)
    if method in NO_BUDGET:
        unused["tree_budget"] = f"method {method} takes no budget"
    if not needs_drafter(method):
        unused["block_size"] = f"method {method} uses no drafter"
    if settings.drafter:
        unused["out_dir"] = "drafter is given"
    if not needs_drafter(method) and settings.target:
        unused |= dict.fromkeys(("drafter", "out_dir"), f"method {method} uses no drafter, and target is given")
    if prompt is not None:
        unused["prompt_file"] = "prompt is given"
    return unused


def show(target: Target, rounds: Iterator[list[int]]) -> tuple[list[int], list[int], float]:
    """Print the answer as it comes. Returns its tokens, how many of them each pass gained, and the seconds."""
    start = time.perf_counter()
    to_print, to_count = tee(rounds)
    for piece, colour in zip(stream_text(target, to_print), cycle(COLOURS)):
        if sys.stdout.isatty():
            piece = f"\033[{colour}m{escape_controls(piece)}\033[0m"
        print(piece, end="", flush=True)
    print(flush=True)
    seconds = time.perf_counter() - start

    passes = list(to_count)
    answer = [token for tokens in passes for token in tokens]
    return answer, [len(tokens) for tokens in passes], seconds


def beside_lookup(drafter: Drafter, prompt: list[int], answer: list[int], gains: list[int], seed: int) -> str:
    """A remark, if lookup alone would have done as well. Its trees are replayed along the answer, with no model."""
    budget = tree_budget if isinstance(tree_budget, int) else USUAL_BUDGET
    alone = TextAlone(prompt, answer, max_new_tokens).rounds(drafter, "lookup", budget, temperature, seed)
    if not adds_nothing([gains], [alone]):
        return ""
    return f". The drafter adds nothing here: lookup alone, at {budget} nodes, has a tau of {tau([alone]):.2f}"


def read_first_prompt() -> str | None:
    """From the setting, the file or standard input, or else an example. A chat needs none."""
    if prompt is not None:
        text = checked(prompt, "prompt")
    elif prompt_file is not None:
        with refusing("check prompt_file"), open(prompt_file, encoding="utf-8-sig") as file:
            text = read_text(file.read, prompt_file).rstrip("\n")
    elif chat:
        return None
    else:
        piped = "" if sys.stdin.isatty() else read_text(sys.stdin.read, "standard input")
        text = (piped or EXAMPLE).rstrip("\n")
    if not text.strip():
        raise Refusal("the prompt is empty: give some text with --prompt, --prompt_file or standard input")
    return text


def user_turns(first_prompt: str | None) -> Iterator[str]:
    if first_prompt:
        yield first_prompt
    while chat:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = read_text(sys.stdin.readline, "standard input")
        if not line:  # Ctrl-D
            return
        turn = line.lstrip("\ufeff").strip()
        if turn:
            yield turn


def read_text(read: Callable[[int], str], source: str) -> str:
    """`read` is a method of a stream that decodes strictly."""
    try:
        text = read(MAX_PROMPT)
    except UnicodeDecodeError:
        raise Refusal(f"{source} {NOT_UTF8}") from None
    if "\0" in text:  # UTF-16 with no byte-order mark decodes to this
        raise Refusal(f"{source} has a NUL character, so it is damaged or {NOT_UTF8}")
    if len(text) == MAX_PROMPT:
        raise Refusal(f"{source} has over {MAX_PROMPT:,} characters, far past the target's context: shorten it")
    return text


def checked(text: str, name: str) -> str:
    """Python lets bad bytes into the command line."""
    try:
        text.encode()
    except UnicodeError:
        raise Refusal(f"{name} is not UTF-8: set the terminal to UTF-8, or use prompt_file") from None
    return text


if __name__ == "__main__":
    configurator.run(main, globals())
