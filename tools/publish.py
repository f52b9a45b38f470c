"""Write a folder that is safe to upload: the drafter and a model card, with none of your chats or paths.

python -m tools.publish --out_dir=out --folder=upload
python -m tools.publish --target=owner/name     # the hub name of a target that you trained for in a local folder
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import configurator
from checkpoint.config import DrafterConfig
from checkpoint.files import read_config, read_weights, write_drafter
from common.messages import Refusal
from configurator import Settings
from evaluation.scores import table
from target.info import read_info
from training.state import Progress, read_progress

out_dir = "out"  # where train.py left its drafter
folder = "upload"  # a new folder, or one that this has written before
target: str | None = None  # the target's name on the hub; by default the recorded one, unless that is a path

FILES = {"README.md", "config.json", "model.safetensors"}
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
RECIPE = """max_anchors gamma dpace kl_weight cap_weight noise_kind noise_start noise_end row_length rows_per_step
    soft_selector optimizer muon_steps learning_rate codebook_boost warmup weight_decay regenerate thinking
    """  # no setting here can hold a path or a text


def measured(run: Progress | None) -> str:
    best = run and next((record for record in reversed(run.log) if record["tau_tree"] == run.best_tau), None)
    if not (run and best):
        return "Not measured."
    given = run.settings
    return (
        f"{best['tau_tree']:.2f} with a tree of {given['tree_budget']} nodes, and {best['tau_chain']:.2f} with a "
        f"chain, which serving engines verify. That is without lookup, at step {best['step']}, on greedy answers of "
        f"up to {given['eval_tokens']} tokens to up to {given['eval_prompts']} prompts that it was not trained on. "
        "The same prompts picked this checkpoint."
    )


def model_card(config: DrafterConfig, parameters: int, run: Progress | None) -> str:
    name, slots = config.target or "TARGET", config.block_size - 1
    metadata = f"base_model: {config.target}\n" if config.target else ""
    shape = f"a model of width {config.hidden_size}, {config.num_target_layers} layers and {config.vocab_size} tokens"
    used = [key for key in RECIPE.split() if run and key in run.settings]  # an older run has fewer
    recipe = table([{"setting": key, "value": str(run.settings[key])} for key in used]) if run else ""
    return f"""---
{metadata}tags: [dflash, speculative-decoding, nanodflash]
---

# A DFlash drafter for {config.target or shape}

It guesses {slots} tokens ahead for its target to verify, so the text is always the target's own.
{config.describe(parameters)}.

## Tau, in tokens a pass of the target

{measured(run)}

## Use

DRAFTER is this folder, or its name on the hub.

```bash
nanodflash sample --target={name} --drafter=DRAFTER --prompt="Why is the sky blue?"
vllm serve {name} --speculative-config '{{"model": "DRAFTER", "num_speculative_tokens": {slots}}}'
sglang serve --model-path {name} --speculative-algorithm DFLASH --speculative-draft-model-path DRAFTER
```

## Recipe

{f"Trained with nanodflash for {run.step} steps." if run else "Not recorded."}

{recipe}"""


def main(settings: Settings) -> None:
    config, upload = read_config(out_dir), Path(folder)
    if target is not None and not HUB_NAME.fullmatch(target):
        raise Refusal(f"target is {target}: give its name on the hub, as owner/name")
    held = {path.name for path in upload.glob("*")}
    if held and (held != FILES or b"speculative-decoding, nanodflash" not in (upload / "README.md").read_bytes()):
        raise Refusal(f"{upload} holds other files, which would be uploaded or replaced: give a new --folder")
    run = read_progress(Path(out_dir)) if Path(out_dir, "state", "progress.json").exists() else None
    weights, family = read_weights(out_dir), None
    with suppress(Refusal):  # only the notes on serving need it
        family = read_info(str(config.target)).config.model_type

    public = target or (config.target if HUB_NAME.fullmatch(config.target or "") else None)
    config = replace(config, target=public)
    write_drafter(upload, config, weights, family)
    card = model_card(config, sum(weight.numel() for weight in weights.values()), run)
    (upload / "README.md").write_text(card, encoding="utf-8")
    print(f"{upload} is ready: hf upload OWNER/NAME {upload}" + ("" if public else ". --target would name its target"))


if __name__ == "__main__":
    configurator.run(main, globals())
