"""MNN's tokens per second with and without the drafter, run alternately on each prompt, and whether the texts agree.

python -m tools.time_mnn --folder=out/mnn --threads=2
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import configurator
from common.messages import Refusal
from configurator import Settings
from tools.export_mnn import check_installed

folder = "out/mnn"  # what tools.export_mnn wrote
prompts: list[str] | None = None  # by default three examples
max_new_tokens = 128  # the longest answer
repeats = 3  # each prompt's fastest run counts
threads = 4  # give no more than there are free cores
memory = "high"  # low keeps quantised weights packed, but then the texts can differ

EXAMPLES = [
    "A baker makes 12 trays of 8 rolls and sells 70 of the rolls. How many rolls are left?",
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue?",
]


def load(path: str | Path, drafting: bool, **overrides: Any) -> Any:
    """MNN's engine, good for one prompt: with a drafter it keeps the last text's context, even after a reset."""
    from _mnncengine import llm  # its wrapper, MNN.llm, drops results and the limit on tokens

    config = Path(path, "config.json")
    if not config.is_file() or json.loads(config.read_bytes()).get("speculative_type") != "dflash":
        raise Refusal(f"{path} has no MNN export with a drafter: write one with python -m tools.export_mnn")
    engine = llm.create(str(config))
    settings = {"sampler_type": "greedy", "jinja": {"context": {"enable_thinking": False}}, **overrides}
    if not drafting:
        settings |= {"speculative_type": "", "hidden_states": False}
    engine.set_config(json.dumps(settings))
    if not engine.load():
        raise Refusal(f"MNN cannot load {path}: export it again")
    return engine


def answer(prompt: str, limit: int, drafting: bool) -> tuple[list[int], float]:
    """The tokens, and the seconds that they took, prefill included."""
    engine = load(folder, drafting, thread_num=threads, memory=memory)
    ids = engine.tokenizer_encode(engine.apply_chat_template(prompt))
    counted = limit - 1 if drafting else limit  # with a drafter, MNN does not count the first token
    start = time.perf_counter()
    tokens = engine.generate(ids, max(1, counted))
    return tokens[:limit], time.perf_counter() - start


def compare(prompt: str) -> str:
    """A row of the table: the best speed of each way, and whether they always wrote the same text."""
    plain_speed = 0.0
    drafted_speed = 0.0
    same_text = "yes"
    for _ in range(repeats):
        expected, seconds = answer(prompt, max_new_tokens, drafting=False)
        plain_speed = max(plain_speed, len(expected) / seconds)
        tokens, seconds = answer(prompt, len(expected), drafting=True)  # a drafted round can run past a stop token
        drafted_speed = max(drafted_speed, len(tokens) / seconds)
        if tokens != expected:
            same_text = "NO"
    speeds = f"{plain_speed:8.1f} {drafted_speed:10.1f} {drafted_speed / plain_speed:9.2f}"
    return f"{len(expected):6} {speeds}  {same_text:9}  {prompt[:40]!r}"


def main(settings: Settings) -> None:
    check_installed()
    if min(max_new_tokens, repeats, threads) < 1 or memory not in ("high", "low"):
        raise Refusal("max_new_tokens, repeats and threads must be 1 or more, and memory high or low")
    if not all(prompts or EXAMPLES):
        raise Refusal("a prompt is empty: give each some text")
    # MNN logs to standard output. So the table gets a copy of that stream, and the stream itself goes to stderr.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        print("tokens  plain/s  drafter/s  speed-up  same text  prompt", file=results, flush=True)
        for prompt in prompts or EXAMPLES:
            print(compare(prompt), file=results, flush=True)


if __name__ == "__main__":
    configurator.run(main, globals())
