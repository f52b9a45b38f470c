"""`speed_up` against transformers' `generate`, and tools/serve.py against sample.py's loop. Greedy, and in fp32.

python -m tools.time_apps --data=maths.jsonl
"""

import copy
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import configurator
from checkpoint.drafter import load_models
from checkpoint.locate import BUNDLED
from common.messages import Refusal
from configurator import Settings
from ddtree import generate
from evaluation.prompts import Question, draw_prompts
from evaluation.scores import paired_ratio, rate, table
from extensions.drop_in import speed_up
from target import Target, stream_text
from tools import serve

drafter = str(BUNDLED)  # a folder or a hub name
data: str | None = None  # a file of prompts; by default the built-in ones
prompts = 10  # the most to draw
max_new_tokens = 128  # the longest answer

BASELINES = {"speed_up": "generate", "server": "sample.py", "server, streamed": "sample.py"}


def with_generate(model: Any, target: Target, question: Question) -> int:
    """Like the two below, it returns the answer's length."""
    ids = torch.tensor([question.encode(target.tokenizer)], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)
    return output.shape[1] - ids.shape[1]


def as_sample_does(target: Target, drafter: Any, question: Question) -> int:
    rounds = list(generate(target, drafter, question.encode(target.tokenizer), max_new_tokens))
    list(stream_text(target, iter(rounds)))
    return sum(map(len, rounds))


def from_server(client: Any, name: str, question: Question, stream: bool = False) -> int:
    request = dict(model=name, messages=question.messages, max_tokens=max_new_tokens, temperature=0)
    if not stream:
        return client.chat.completions.create(**request).usage.completion_tokens
    *_, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    return last.usage.completion_tokens


@contextmanager
def client_of_a_server() -> Iterator[Any]:
    import openai

    command = [sys.executable, "-m", serve.__name__, f"--drafter={drafter}", "--dtype=float32", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr or ():
                log += line
                if "startup complete" in line:
                    break
            else:
                raise Refusal(f"the server did not start: {log}")
            [url] = re.findall(r"http://localhost:\d+/v1", log)
            yield openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
        finally:
            server.terminate()
            server.communicate()


def main(settings: Settings) -> None:
    warm_up, *questions = (question for question, _ in draw_prompts(data, prompts + 1, None, seed=0))
    target, [loaded] = load_models([drafter], None, dtype="float32")
    own = Target.from_pretrained(target.name, dtype="float32", kernel=False).model.requires_grad_(True)  # as loaded
    fast = speed_up(copy.deepcopy(own), drafter)

    with client_of_a_server() as client:
        ways: dict[str, Callable[[Question], int]] = {
            "generate": partial(with_generate, own, target),
            "speed_up": partial(with_generate, fast, target),
            "sample.py": partial(as_sample_does, target, loaded),
            "server": partial(from_server, client, target.name),
            "server, streamed": partial(from_server, client, target.name, stream=True),
        }
        work: dict[str, list[tuple[int, float]]] = {name: [] for name in ways}
        for question in [warm_up, *questions]:  # the ways alternate, so a busy spell slows them all alike
            fast.generate(max_new_tokens=1)  # or it would reuse the template's first tokens, as `generate` cannot
            for name, way in ways.items():
                start = time.perf_counter()
                tokens = way(question)
                if question is not warm_up:
                    work[name].append((tokens, time.perf_counter() - start))

    rows = []
    for name, its_work in work.items():
        row = {"way": name, "tokens": sum(tokens for tokens, _ in its_work), "tokens/s": rate(its_work)}
        if name in BASELINES:
            ratio, low, high = paired_ratio(work[BASELINES[name]], its_work)
            row["ratio"] = f"{ratio:.2f} ({low:.2f} to {high:.2f}) times {BASELINES[name]}"
        rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    configurator.run(main, globals())
