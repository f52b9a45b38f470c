"""The decoders that bench.py runs beside ours, each on the untouched model."""

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from checkpoint.files import read_config
from common.messages import Refusal, say
from model import Drafter
from target import Target

Peer = Callable[[list[int]], list[int]]  # prompt -> answer


def peers(target: Target, drafter: str, max_new_tokens: int, temperature: float, **options: Any) -> dict[str, Peer]:
    """`options` are `generate`'s top_k, top_p, min_p and stop_strings."""
    given = {name: value for name, value in options.items() if value is not None}
    stops = dict(stop_strings=given.pop("stop_strings"), tokenizer=target.tokenizer) if "stop_strings" in given else {}
    sampling = stops | (dict(given, do_sample=True, temperature=temperature) if temperature else dict(do_sample=False))

    def with_transformers(prompt: list[int], **method: Any) -> list[int]:
        ids = torch.tensor([prompt], device=target.device)
        limit = min(max_new_tokens, target.max_length - len(prompt))
        output = target.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            eos_token_id=target.stop_ids or None,
            pad_token_id=0,
            **sampling | method,
        )
        return output[0, len(prompt) :][:limit].tolist()

    found: dict[str, Peer] = {"generate": with_transformers}
    if target.is_recurrent:
        return found  # the others cannot take a rejected token back out of a recurrent state
    found["generate, prompt lookup"] = partial(with_transformers, prompt_lookup_num_tokens=10)
    if importlib.util.find_spec("dflash") and not (stops or given.get("min_p")):  # it has neither
        from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate

        kind = DFlash2DraftModel if read_config(drafter).selector_rank else DFlashDraftModel
        theirs = kind.from_pretrained(drafter, dtype=target.dtype).to(target.device).eval()

        def with_zlab(prompt: list[int]) -> list[int]:
            ids = torch.tensor([prompt], device=target.device)
            target.head.requires_grad_(True)  # as transformers loads it: their slice goes through a frozen head slowly
            cuts = {name: given[name] for name in ("top_k", "top_p") if name in given}
            output = dflash_generate(theirs, target.model, ids, max_new_tokens, target.stop_ids, temperature, **cuts)
            target.head.requires_grad_(False)
            return output[0, len(prompt) :].tolist()

        found["z-lab dflash_generate"] = with_zlab
    return found


# ---------------------------------------------------------------------------------------------------------------------
# llama.cpp as a peer in bench.py, on the same weights and threads. The times are its own, so loading is left out.

Timer = Callable[[list[int], int], tuple[int, float]]  # a prompt and an answer's length -> tokens written, and seconds
PLAIN, SPECULATIVE, CONVERTER = "build/bin/llama-bench", "build/bin/llama-speculative-simple", "convert_hf_to_gguf.py"
F16 = "llama.cpp F16"


def check_build(checkout: str) -> None:
    for part in (CONVERTER, PLAIN, SPECULATIVE):
        if not Path(checkout, part).expanduser().exists():
            raise Refusal(f"llama_cpp has no {part}: give a checkout of llama.cpp in which that is built")


def llama_cpp_timers(checkout: str, drafter: Drafter, scratch: Path, temperature: float) -> dict[str, Timer]:
    """Plain decoding in F16 and Q8_0, and F16 with the drafter if llama.cpp takes it. Their files go into `scratch`."""
    root, target = Path(checkout).expanduser(), drafter.target
    folder = target.name
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.model"])
    threads = ["-t", torch.get_num_threads()]

    def convert(source: str | Path, name: str, kind: str, *more: str) -> Path:
        file = scratch / f"{name}.gguf"
        _call(sys.executable, root / CONVERTER, source, "--outtype", kind, "--outfile", file, *more)
        return file

    def plain(file: Path, prompt: list[int], length: int) -> tuple[int, float]:
        """On random tokens, and with no sampling. The answer's first token comes with the prompt's pass."""
        sizes = ["-p", 0, "-n", 0, "-pg", f"{len(prompt)},{length - 1}", "-r", 1]
        [test] = json.loads(_call(root / PLAIN, "-m", file, *threads, *sizes, "-o", "json").stdout)
        return length, test["avg_ns"] / 1e9

    def speculative(prompt: list[int], length: int) -> tuple[int, float]:
        (scratch / "prompt").write_text(target.tokenizer.decode(prompt) + "\n", "utf-8")  # it drops the last newline
        files = ["-m", half, "-md", draft, "-f", scratch / "prompt", "--no-escape"]
        drafts = ["--spec-type", "draft-dflash", "--spec-draft-n-max", drafter.config.block_size - 1]
        sizes = ["-c", len(prompt) + length + 256, "-n", length - 1, "--temp", temperature]
        report = _call(root / SPECULATIVE, *files, *drafts, *sizes, *threads).stderr
        (_, reading), (written, writing) = re.findall(r"(?:en|de)coded +(\d+) tokens in +([\d.]+)", report)
        return int(written), float(reading) + float(writing)

    say(f"Converting {target.name} for llama.cpp")
    half, eighth = (convert(folder, kind, kind) for kind in ("f16", "q8_0"))
    timers: dict[str, Timer] = {F16: partial(plain, half), "llama.cpp Q8_0": partial(plain, eighth)}
    try:
        drafter.save_pretrained(scratch / "drafter")
        draft = convert(scratch / "drafter", "draft", "f16", "--target-model-dir", folder)
        speculative(target.tokenizer.encode("A trial"), 2)
    except Refusal as error:
        say(f"llama.cpp is timed without the drafter: {error}")
        return timers
    return timers | {f"{F16}, with the drafter": speculative}


def _call(*command: Any) -> subprocess.CompletedProcess:
    words = list(map(str, command))
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise Refusal(f"llama.cpp failed ({last}): run {' '.join(words)} to see why, or leave llama_cpp out")
    return done
