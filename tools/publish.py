"""Write a folder to upload: the drafter and a model card, with none of your chats or paths.

python -m tools.publish --out_dir=out --folder=upload
python -m tools.publish --target=owner/name     # the hub name of a target that you trained for in a local folder
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import metadata_load
from transformers.utils import cached_file

import configurator
from checkpoint.config import DrafterConfig
from checkpoint.files import read_config, read_weights, write_drafter
from checkpoint.locate import BUNDLED
from common.messages import Refusal, refusing_errors, say
from configurator import Settings
from evaluation.scores import table
from target.info import read_info
from training.state import Progress, read_progress

out_dir = "out"  # where train.py left its drafter
folder = "upload"  # a new or empty folder
overwrite = False  # replace the drafter and the card that this has written there before
target: str | None = None  # the target's name on the hub; by default the recorded one, unless that is a path
init_from: str | None = None  # likewise, of the drafter that the run began from
license: str | None = None  # the drafter's, such as apache-2.0; by default the target's
credit: str | None = None  # a sentence that credits the data; one is written for data from the hub

FILES = {"README.md", "config.json", "model.safetensors"}
TAGS = "tags: [dflash, speculative-decoding, nanodflash]"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
LICENSE_ID = re.compile(r"\w[\w.-]*", re.ASCII)
RECIPE = (  # none of these can hold a path or a text
    "max_anchors", "gamma", "dpace", "kl_weight", "cap_weight", "noise_kind", "noise_start", "noise_end", "row_length",
    "rows_per_step", "soft_selector", "optimizer", "muon_steps", "learning_rate", "codebook_boost", "warmup",
    "weight_decay", "regenerate", "thinking", "teacher_temperature", "codebook_mlp",
)  # fmt: skip
WILDCHAT_TERMS = (
    "WildChat is by the Allen Institute for AI (Zhao et al., 2024), and is made available under the "
    "[ODC Attribution License](https://opendatacommons.org/licenses/by/1-0/)."
)


def hub_name(recorded: str | None) -> str | None:
    """A recorded name, unless it is a path."""
    if recorded and HUB_NAME.fullmatch(recorded) and not Path(recorded).exists():
        return recorded
    return None


def license_of(model: str | None) -> str | None:
    """From the model's own card, if it has one that can be reached."""
    with suppress(Refusal), refusing_errors("no licence"):
        name = metadata_load(cached_file(model, "README.md"))["license"]  # type: ignore[arg-type, index]
        if LICENSE_ID.fullmatch(name):
            return name
    return None


def hub_data_set(run: Progress | None) -> str | None:
    data = run.settings["data"] if run else None
    if data and data.startswith("hf:"):
        return hub_name(data.split(":")[1])
    return None


def engine_limits(config: DrafterConfig) -> list[str]:
    """What vLLM and SGLang do otherwise than our own chain."""
    limits = []
    if config.shortlist:
        limits.append(
            f"They ignore its shortlist of {config.shortlist:,} token ids, and draft from the whole vocabulary, "
            "most of which it was rarely trained on."
        )
    top_k = config.as_served().selector_top_k
    if top_k != config.selector_top_k:
        limits.append(f"Their selector ranks {top_k} tokens a slot, and ours {config.selector_top_k}.")
    return limits


def tau_section(config: DrafterConfig, run: Progress | None) -> str:
    limits = engine_limits(config)
    engines = " ".join(["vLLM and SGLang verify a chain, with no tree and no lookup.", *limits])
    if run is None or not run.best_tau:
        return f"Not measured: `nanodflash bench` gives both our tau and the engines'.\n\n{engines}"

    engine_tau = run.engine_tau
    for record in run.log:
        is_exported = (record["step"], record["tau_tree"]) == (run.exported_step, run.best_tau)
        if is_exported and engine_tau is None and not limits:  # then their chain is ours
            engine_tau = record["tau_chain"]
    theirs = f"{engine_tau:.2f}, by our replay of their chain" if engine_tau else "not measured; see `nanodflash bench`"
    settings = run.settings
    prompts = run.log[-1].get("prompts", f"up to {settings['eval_prompts']}")  # the oldest runs did not count them
    picked = " The same prompts picked this step." if settings.get("export") != "last" else ""
    return (
        f"- nanodflash: {run.best_tau:.2f} with a tree of {settings['tree_budget']} nodes, without lookup\n"
        f"- vLLM and SGLang: {theirs}\n\n"
        f"That is on greedy answers of up to {settings['eval_tokens']} tokens to {prompts} "
        f"held-out prompts.{picked}\n\n{engines}"
    )


def starting_point(run: Progress) -> str:
    recorded = run.settings["init_from"]
    if recorded == "scratch":
        return "random weights"
    if Path(recorded).parts[-2:] == BUNDLED.parts[-2:]:
        return f"nanodflash's bundled drafter, pretrained/{BUNDLED.name}"
    name = init_from or hub_name(recorded)
    return f"[{name}](https://huggingface.co/{name})" if name else "another drafter, which was in a local folder"


def training_section(run: Progress | None) -> str:
    if run is None:
        return "Not recorded."
    if run.exported_step == 0:
        step = f"These are the starting weights (step 0): none of the run's {run.step} steps improved on them."
    elif run.exported_step is None:
        step = f"The run had {run.step} steps, and did not record which of them these weights are from."
    else:
        step = f"These are the weights of step {run.exported_step} of {run.step}."
    used = [key for key in RECIPE if key in run.settings]  # an older run has fewer
    recipe = table([{"setting": key, "value": str(run.settings[key])} for key in used])
    return f"{step} The run began from {starting_point(run)}.\n\n{recipe}".strip()


def data_section(run: Progress | None) -> str:
    data_set = hub_data_set(run)
    if data_set:
        terms = WILDCHAT_TERMS if data_set.startswith("allenai/WildChat") else "Its own card has its licence."
        source = f"Contains information from [{data_set}](https://huggingface.co/datasets/{data_set}). {terms}"
    elif run is None:
        source = "Not recorded."
    elif run.settings["data"] is None:
        source = "The target wrote the conversations itself."
    else:
        source = "Conversations from local files."
    return f"{source} {credit or ''}".strip()


def model_card(config: DrafterConfig, parameters: int, run: Progress | None, license_id: str, is_adapter: bool) -> str:
    metadata = [f"license: {license_id}", "pipeline_tag: text-generation", TAGS]
    if config.target:
        metadata.append(f"base_model: {config.target}")
    if hub_data_set(run):
        metadata.append(f"datasets: [{hub_data_set(run)}]")
    front_matter = "\n".join(metadata)
    name = config.target or "TARGET"
    served = "MERGED" if is_adapter else name
    merged = " The target is an adapter, and MERGED is its base model with the adapter merged in." if is_adapter else ""
    slots = config.block_size - 1
    shape = f"a model of width {config.hidden_size}, {config.num_target_layers} layers and {config.vocab_size} tokens"
    return f"""---
{front_matter}
---

# A DFlash drafter for {config.target or shape}

It guesses {slots} tokens ahead for its target to verify, so the text is always the target's own.
{config.describe(parameters)}.

## Tau, in tokens a pass of the target

{tau_section(config, run)}

## Use

DRAFTER is this folder, or its name on the hub.{merged}

```bash
nanodflash sample --target={name} --drafter=DRAFTER --prompt="Why is the sky blue?"
vllm serve {served} --speculative-config '{{"method": "dflash", "model": "DRAFTER", "num_speculative_tokens": {slots}}}'
sglang serve --model-path {served} --speculative-algorithm DFLASH --speculative-draft-model-path DRAFTER
```

## Data

{data_section(run)}

## Training

{training_section(run)}
"""


def check_flags(upload: Path) -> None:
    for setting, name in {"target": target, "init_from": init_from}.items():
        if name is not None and not HUB_NAME.fullmatch(name):
            raise Refusal(f"{setting} is {name}: give its name on the hub, as owner/name")
    if license is not None and not LICENSE_ID.fullmatch(license):
        raise Refusal(f"license is {license}: give one of the hub's ids, such as apache-2.0")
    held = {path.name for path in upload.glob("*")}
    is_ours = held == FILES and TAGS.encode() in (upload / "README.md").read_bytes()
    if held and not is_ours:
        raise Refusal(f"{upload} holds other files, which would be uploaded or replaced: give a new --folder")
    if held and not overwrite:
        raise Refusal(f"{upload} already holds a drafter: give a new --folder, or add --overwrite=True")


def main(settings: Settings) -> None:
    upload = Path(folder)
    config = read_config(out_dir)
    config.check_native("publish")
    check_flags(upload)
    run = read_progress(Path(out_dir)) if Path(out_dir, "state", "progress.json").exists() else None
    if run is None or run.settings["init_from"] == "scratch":
        settings.refuse_unused({"init_from": f"{out_dir} records no drafter that it began from"})
    weights = read_weights(out_dir)
    info = None
    with suppress(Refusal):  # only the notes on serving need the target
        info = read_info(str(config.target))
    license_id = license or license_of(config.target) or license_of(target) or "unknown"

    config = replace(config, target=target or hub_name(config.target))
    parameters = sum(weight.numel() for weight in weights.values())
    card = model_card(config, parameters, run, license_id, is_adapter=info is not None and info.base != info.name)
    write_drafter(upload, config, weights, info.config.model_type if info else None, overwrite=overwrite)
    (upload / "README.md").write_text(card, encoding="utf-8")

    if config.target is None:
        say("The card does not name the target, which was a local folder: --target gives its name on the hub")
    if license is None:
        say(f"The card's licence is {license_id}, going by the target's card: --license gives another")
    if run and run.settings["data"] and not (hub_data_set(run) or credit):
        say("If the data asks for credit, give a sentence as --credit")
    print(f"{upload} is ready: hf upload OWNER/NAME {upload}")


if __name__ == "__main__":
    configurator.run(main, globals())
