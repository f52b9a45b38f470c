"""Before a run: check its inputs, load its target, and try the whole loop, so that what will fail does so early."""

import importlib.util
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from checkpoint.config import DrafterConfig
from checkpoint.files import read_config, weight_files
from common.devices import cpu_has, release_memory
from common.messages import LEADER, Refusal, refusing_errors, say
from configurator import FLAG, Settings
from data.write import write_filler
from target import Target
from target.info import TargetInfo, read_info
from target.kept import KeptStates
from training.evaluate import given_prompts
from training.prepare import must_write, tokenized
from training.ranks import Ranks
from training.report import Pace, Trained, announce_trial
from training.shape import drafter_config
from training.state import Progress


def check_inputs(settings: Settings, resumed: Progress | None) -> TargetInfo:
    """Refuse all that can be refused before the target's weights are loaded. Sets `settings.data_limit`."""
    info = read_info(settings.target)
    if info.tokenizer is None:
        raise Refusal(f"{info.name} has no tokenizer to read conversations with: add its files to that folder")
    if settings.init_from not in ("scratch", "resume"):
        _check_init_from(settings, info)
    if resumed:
        DrafterConfig.from_json(resumed.config).check_fits(info)
        settings.data_limit = resumed.settings.get("data_limit")
    else:
        settings.data_limit = _data_limit(settings)
        if not must_write(settings) and not settings.show_mask:  # which reads every row
            of_writing = ["server", "temperature"] if settings.eval_data else ["server", "temperature", "thinking"]
            settings.refuse_unused(dict.fromkeys(of_writing, "the data has all its answers and regenerate is off"))
    if settings.eval_data:
        given_prompts(info, settings)
    if settings.wandb_project:
        _log_in_to_wandb()
    return info


def _check_init_from(settings: Settings, target: TargetInfo) -> None:
    config = read_config(settings.init_from)
    config.check_native("fine-tune")
    if config.hidden_size != target.config.hidden_size:  # all else can be fitted to another target
        config.check_fits(target)
    if not settings.show_mask:
        weight_files(settings.init_from)
    if Path(settings.init_from).is_dir():  # recorded in full, so that a model card never takes it for a hub name
        settings.init_from = str(Path(settings.init_from).resolve())


def _data_limit(settings: Settings) -> int | None:
    """`conversations` limits the data only if it is given along with the data. A recipe's own is for written ones."""
    is_limit = settings.origin("conversations") in (FLAG, settings.origin("data")) and settings.given("conversations")
    return settings.conversations if settings.data and is_limit else None


def _log_in_to_wandb() -> None:
    if not importlib.util.find_spec("wandb"):
        raise Refusal("wandb_project is set, but wandb is not installed: pip install wandb")
    if LEADER:
        import wandb

        with refusing_errors("wandb_project is set, but wandb cannot log in: run wandb login"):
            wandb.login()


def training_dtype(name: str, device: torch.device) -> str:
    """On a CPU that has bf16 natively, `auto` is bf16, which trains three times as fast as fp32."""
    if name == "auto" and device.type == "cpu" and cpu_has("avx512_bf16"):
        return "bfloat16"
    return name


def load_target(settings: Settings, device: torch.device, resumed: Progress | None = None) -> Target:
    dtype = training_dtype(settings.dtype, device)
    target = Target.from_pretrained(settings.target, device, dtype, graphs=settings.graphs, kernel=settings.kernel)
    say(f"{target.name} runs on {target.device}, in {str(target.dtype).removeprefix('torch.')}")
    if resumed:
        _check_same_weights(target, DrafterConfig.from_json(resumed.config))
    return target


def _check_same_weights(target: Target, config: DrafterConfig) -> None:
    """A target may have moved. The oldest runs have no hash of its weights."""
    if config.target_identity not in (None, target.identity):
        advice = "give that target, or fine-tune for this one with --init_from=OUT_DIR and another --out_dir"
        raise Refusal(f"{target.name} has other weights than {config.target} had when the run began: {advice}")


def keep_states(target: Target, settings: Settings, ranks: Ranks, resumed: Progress | None = None) -> None:
    """Have the target keep the hidden states that it makes in out_dir, up to `keep_gib` on each rank."""
    if settings.overwrite and not resumed:  # those of the run that is replaced would only take up the room
        drop_kept_states(target, settings, ranks)
    if settings.keep_gib:
        config = drafter_config(target, settings, resumed.config if resumed else None)
        folder = Path(settings.out_dir, "kept")
        target.kept = KeptStates(folder, target, config.target_layer_ids, settings.keep_gib, ranks.rank)


def drop_kept_states(target: Target, settings: Settings, ranks: Ranks) -> None:
    """The kept states can take gigabytes, and only an unfinished run has a use for them."""
    target.kept = None
    ranks.wait()
    if ranks.rank == 0:
        for file in Path(settings.out_dir).glob("kept/*/rank[0-9]*"):
            shutil.rmtree(file.parent, ignore_errors=True)
    ranks.wait()


def trial_run(train: Callable[..., Trained], target: Target, settings: Settings, ranks: Ranks) -> Pace:
    """Two steps on full rows of filler, an evaluation and a save. The second step has the optimiser's state too."""
    folder = Path(settings.out_dir, ".trial")
    length = min(settings.pack_length or settings.row_length, settings.row_length, target.max_length)
    trial = settings.but(
        out_dir=str(folder), row_length=length, rows_per_step=ranks.size, max_iters=2, max_minutes=None,
        learning_rate=0.0, eval_interval=2, eval_data=None, eval_prompts=1, eval_tokens=4, wandb_project=None,
        fields=None,
    )  # fmt: skip
    try:
        keep_states(target, trial, ranks)
        filler = write_filler(folder, length) if ranks.rank == 0 else ""
        corpus = tokenized(target, trial, ranks, filler, folder)
        trained = train(target, corpus, trial, ranks, trial=True)
        ranks.wait()
    except Refusal as error:
        raise Refusal(f"the trial run failed: {error}".replace(str(folder), settings.out_dir)) from error
    finally:
        target.kept = None
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)  # NFS keeps the files that are still mapped

    # Both steps had the same document, so the second found the target's states, if any are kept.
    second = trained.last_step_seconds / ranks.size
    first = (trained.progress.seconds - trained.last_step_seconds) / ranks.size
    pace = Pace(new=first if settings.keep_gib else second, kept=second)
    announce_trial(trained.drafter, settings, pace)
    del trained
    release_memory()
    return pace
