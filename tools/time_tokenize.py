"""Show that tokenising takes linear time and flat memory.

$ python -m tools.time_tokenize HuggingFaceTB/SmolLM2-135M-Instruct 8000 80000
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from data.pack import Corpus, tokenize


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main(target: str, *counts: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(target)
    print(f"peak memory with the tokenizer loaded: {peak_megabytes():.0f} MB")
    print("conversations  tokenise (CPU s)  reuse (CPU s)  pack (CPU s)  peak MB  rows filled")
    for count in sorted(map(int, counts)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data = folder / "chats.jsonl"
            with data.open("w", encoding="utf-8") as file:
                for number in range(count):
                    row = {"prompt": f"What is {number} plus one?", "completion": "Let me think. " * (1 + number % 20)}
                    print(json.dumps(row), file=file)
            seconds = []
            for _ in range(2):  # the second call finds the files of the first
                start = time.process_time()
                tokenize(str(data), tokenizer, [tokenizer.eos_token_id], folder, row_length=4096)
                seconds.append(time.process_time() - start)
            start = time.process_time()
            rows = Corpus(folder).rows(seed=0, epoch=0)
            packing = time.process_time() - start
            peak = peak_megabytes()
            filled = sum(row.input_ids.numel() for row in rows) / (4096 * len(rows))
            print(f"{count:13,}  {seconds[0]:16.1f}  {seconds[1]:13.1f}  {packing:12.2f}  {peak:7.0f}  {filled:11.1%}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
