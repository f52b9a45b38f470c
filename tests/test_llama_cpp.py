"""Our drafters in a real llama.cpp. Set LLAMA_CPP to a checkout with build/bin/llama-speculative-simple in it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from scripts import downloaded
from tiny import text

from checkpoint.drafter import load_models
from checkpoint.locate import BUNDLED
from data.render import encode_prompt
from ddtree import generate
from evaluation.prompts import BUILT_IN

CHECKOUT = Path(os.environ.get("LLAMA_CPP", "llama.cpp"))
PROGRAM = CHECKOUT / "build" / "bin" / "llama-speculative-simple"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs a build of llama.cpp, named in LLAMA_CPP")


def call(*command):
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout, done.stderr


def test_llama_cpp_writes_our_text_in_as_many_passes_as_our_chain(tmp_path):
    folder = snapshot_download(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), allow_patterns=["*.json", "model.*"])
    target, [drafter] = load_models([os.environ.get("DRAFTER", str(BUNDLED))], None, "cpu")
    drafter.save_pretrained(tmp_path / "drafter")
    convert = [sys.executable, CHECKOUT / "convert_hf_to_gguf.py", "--outtype", "f32", "--outfile"]
    call(*convert, tmp_path / "target.gguf", folder)
    call(*convert, tmp_path / "draft.gguf", tmp_path / "drafter", "--target-model-dir", folder)
    drafter.config.shortlist = 0  # it has none

    ours = theirs = tokens = 0
    for question in [each for group in BUILT_IN.values() for each in group[:2]]:
        ids = encode_prompt(target.tokenizer, [{"role": "user", "content": question}])
        rounds = list(generate(target, drafter, ids, 64, method="chain"))
        (tmp_path / "prompt").write_text(target.tokenizer.decode(ids) + "\n")  # it drops a file's last newline
        models = ["-m", tmp_path / "target.gguf", "-md", tmp_path / "draft.gguf", "-f", tmp_path / "prompt"]
        drafts = ["--spec-type", "draft-dflash", "--spec-draft-n-max", drafter.config.block_size - 1]
        written, report = call(PROGRAM, *models, *drafts, "-n", len(text(rounds)) - 1, "--temp", 0, "-t", 1)
        counts = {name: int(count) for name, count in re.findall(r"n_(predict|accept) += +(\d+)", report)}
        assert target.tokenizer.decode(text(rounds)[:-1]) in written
        ours, tokens = ours + len(rounds), tokens + len(text(rounds))
        theirs += counts["predict"] - counts["accept"]
    print(f"{tokens} tokens: llama.cpp took {theirs} passes, and our chain {ours}")
    assert theirs == pytest.approx(ours, rel=0.05)
