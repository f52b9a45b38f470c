"""The decoders that bench.py runs beside ours: transformers and z-lab's on the untouched model, and llama.cpp."""

import importlib.util
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from checkpoint.files import locate, read_config
from checkpoint.imported import ImportedConfig
from common.messages import Refusal, say
from evaluation.timing import Contender, Timing
from model import Drafter
from target import Target
from target.sampling import cutoffs

Peer = Callable[[Tensor, int], Tensor]  # a prompt [1, T] and max_new_tokens -> the prompt and its answer


def python_contenders(
    target: Target,
    drafter_folder: str,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    stop_strings: str | list[str] | None,
) -> list[Contender]:
    """transformers' `generate`, and those of its prompt lookup and z-lab's `dflash` that can run these settings."""
    top_k, top_p, min_p = cutoffs(target, top_k, top_p, min_p)  # or transformers would take a top_k of 50
    options: dict[str, Any] = dict(do_sample=False, eos_token_id=target.stop_ids or None, pad_token_id=0)
    if temperature:
        options |= dict(do_sample=True, temperature=temperature, top_k=top_k, top_p=top_p)
        if min_p is not None:
            options["min_p"] = min_p
    if stop_strings is not None:
        options |= dict(stop_strings=stop_strings, tokenizer=target.tokenizer)

    def with_transformers(ids: Tensor, max_new_tokens: int, **method: int) -> Tensor:
        mask = torch.ones_like(ids)
        return target.model.generate(ids, attention_mask=mask, max_new_tokens=max_new_tokens, **options, **method)

    peers: dict[str, Peer] = {"generate": with_transformers}
    if not target.is_recurrent:  # the others cannot take a rejected token back out of a recurrent state
        peers["generate, prompt lookup"] = partial(with_transformers, prompt_lookup_num_tokens=10)
        zlab_has_settings = stop_strings is None and not (temperature and min_p)
        zlab_reads_drafter = not isinstance(read_config(drafter_folder), ImportedConfig)
        if importlib.util.find_spec("dflash") and zlab_has_settings and zlab_reads_drafter:
            peers["z-lab dflash_generate"] = _zlab_peer(target, drafter_folder, temperature, top_k, top_p)
    return [Contender(name, partial(_time_peer, target, peer)) for name, peer in peers.items()]


def _zlab_peer(target: Target, drafter_folder: str, temperature: float, top_k: int, top_p: float) -> Peer:
    from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate

    model_class = DFlash2DraftModel if read_config(drafter_folder).selector_rank else DFlashDraftModel
    drafter = model_class.from_pretrained(locate(drafter_folder), dtype=target.dtype).to(target.device).eval()

    def with_zlab(ids: Tensor, max_new_tokens: int) -> Tensor:
        target.head.requires_grad_(True)  # as transformers loads it: their slice goes through a frozen head slowly
        output = dflash_generate(
            drafter, target.model, ids, max_new_tokens, target.stop_ids, temperature, top_k=top_k, top_p=top_p
        )
        target.head.requires_grad_(False)
        return output

    return with_zlab


def _time_peer(target: Target, peer: Peer, prompt: list[int], max_new_tokens: int, seed: int) -> Timing:
    """A peer returns its answer whole, so the prompt's pass is taken to end when the head first gives logits."""
    prefill_end = 0.0

    def note_first_logits(head: nn.Module, inputs: tuple, logits: Tensor) -> None:
        nonlocal prefill_end
        logits[..., 0].cpu()  # waits for the device
        prefill_end = time.perf_counter()
        hook.remove()

    limit = min(max_new_tokens, target.max_length - len(prompt))
    ids = torch.tensor([prompt], device=target.device)
    torch.manual_seed(seed)
    with target.model.get_output_embeddings().register_forward_hook(note_first_logits) as hook:
        start = time.perf_counter()
        text = peer(ids, limit)[0, len(prompt) : len(prompt) + limit].tolist()
        end = time.perf_counter()
    return Timing(len(text), prefill_end - start, end - prefill_end, text=text)


# ---------------------------------------------------------------------------------------------------------------------
# llama.cpp, on the same weights and as many threads. The times are its own, so loading is left out.

CONVERTER = "convert_hf_to_gguf.py"
PLAIN = "build/bin/llama-bench"
SPECULATIVE = "build/bin/llama-speculative-simple"
F16 = "llama.cpp F16"
Q8_0 = "llama.cpp Q8_0"


def check_build(checkout: str) -> None:
    for part in (CONVERTER, PLAIN, SPECULATIVE):
        if not Path(checkout, part).expanduser().exists():
            raise Refusal(f"llama_cpp has no {part}: give a checkout of llama.cpp in which that is built")


def llama_cpp_contenders(
    checkout: str, target: Target, drafter: Drafter | None, scratch: Path, sampling: dict[str, Any]
) -> list[Contender]:
    """Plain decoding in F16 and Q8_0, and F16 with the drafter if one is given. Their files go into `scratch`."""
    root = Path(checkout).expanduser()
    target_folder = target.name
    if not Path(target_folder).is_dir():
        target_folder = snapshot_download(target.name, allow_patterns=["*.json", "*.safetensors", "*.model"])
    threads = ["-t", torch.get_num_threads()]
    top_k, top_p, min_p = cutoffs(target, sampling["top_k"], sampling["top_p"], sampling["min_p"])
    sampler = ["--temp", sampling["temperature"], "--top-k", top_k, "--top-p", top_p, "--min-p", min_p or 0]

    def convert(source: str | Path, name: str, weight_type: str, *flags: str) -> Path:
        file = scratch / f"{name}.gguf"
        _call(sys.executable, root / CONVERTER, source, "--outtype", weight_type, "--outfile", file, *flags)
        return file

    def plain(file: Path, prompt: list[int], length: int, seed: int) -> Timing:
        """On random tokens, and with no sampling. One process runs three tests, and the first is the warm-up."""
        prompts_alone = ["-p", f"1,{len(prompt)}", "-n", 0]  # a pass over one token pages all the weights in
        with_answer = ["-pg", f"{len(prompt)},{length - 1}"]  # the answer's first token comes with the prompt's pass
        once = ["-r", 1, "--no-warmup"]
        report = _call(root / PLAIN, "-m", file, *threads, *prompts_alone, *with_answer, *once, "-o", "json").stdout
        _, prefill_seconds, seconds = (test["avg_ns"] / 1e9 for test in json.loads(report))
        prefill_seconds = min(prefill_seconds, seconds)  # noise can outweigh a very short answer
        return Timing(length, prefill_seconds, seconds - prefill_seconds)

    def speculative(draft_file: Path, slots: int, prompt: list[int], length: int, seed: int) -> Timing:
        prompt_file = scratch / "prompt"
        prompt_file.write_text(target.tokenizer.decode(prompt) + "\n", "utf-8")  # llama.cpp drops the last newline
        files = ["-m", f16_file, "-md", draft_file, "-f", prompt_file, "--no-escape"]
        drafts = ["--spec-type", "draft-dflash", "--spec-draft-n-max", slots]
        sizes = ["-c", len(prompt) + length + 256, "-n", length - 1]
        report = _call(root / SPECULATIVE, *files, *drafts, *sizes, *sampler, *threads).stderr
        [prefill_seconds] = re.findall(r"encoded +\d+ tokens in +([\d.]+)", report)
        [(tokens, decoding_seconds)] = re.findall(r"decoded +(\d+) tokens in +([\d.]+)", report)
        return Timing(int(tokens), float(prefill_seconds), float(decoding_seconds), prefill_tokens=0)

    say(f"Converting {target.name} for llama.cpp")
    f16_file = convert(target_folder, "f16", "f16")
    contenders = [Contender(F16, partial(plain, f16_file))]

    # These two may not run: llama.cpp knows only some targets, and a build's int8 kernels may not suit the CPU.
    trial_prompt = target.tokenizer.encode("A trial, before any prompt is timed")
    with _left_out_if_failing("llama.cpp is timed without Q8_0"):
        q8_file = convert(target_folder, "q8_0", "q8_0")
        plain(q8_file, trial_prompt, 2, 0)
        contenders.append(Contender(Q8_0, partial(plain, q8_file)))
    if drafter is not None:
        with _left_out_if_failing("llama.cpp is timed without the drafter"):
            drafter.save_pretrained(scratch / "drafter")
            draft_file = convert(scratch / "drafter", "draft", "f16", "--target-model-dir", target_folder)
            with_drafter = partial(speculative, draft_file, drafter.config.block_size - 1)
            with_drafter(trial_prompt, 2, 0)
            contenders.append(Contender(f"{F16}, with the drafter", with_drafter))
    return contenders


@contextmanager
def _left_out_if_failing(notice: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        say(f"{notice}: {error}")


def _call(*command: object) -> subprocess.CompletedProcess:
    words = list(map(str, command))
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        was_killed = done.returncode < 0
        cause = signal.strsignal(-done.returncode) if was_killed else done.stderr.strip().rpartition("\n")[2]
        raise Refusal(f"llama.cpp failed ({cause}): run {' '.join(words)} to see why, or leave llama_cpp out")
    return done
