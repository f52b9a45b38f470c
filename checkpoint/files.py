"""The drafter's checkpoint in z-lab's layout, in a folder or on the hub: config.json and model.safetensors."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import cached_file

from checkpoint.config import DrafterConfig
from checkpoint.engines import engine_notes
from checkpoint.folder import DRAFTER_FILES, drafter_folder, holds, local_target
from checkpoint.imported import ImportedConfig, config_from_json
from common.files import read_tensors, replacing, safetensors_paths, write_tensors
from common.messages import NotFound, Refusal, refusing, say
from target.supported import check_not_gguf

ROOT = Path(__file__).parents[1]  # of the checkout, or of the installed package
NO_DRAFTER = "give a folder that train.py wrote, or a hub name that you have access to"


def read_config(name_or_dir: str | Path) -> DrafterConfig:
    path = _find(name_or_dir, "config.json")
    if path is None:
        check_not_gguf(name_or_dir)
        raise NotFound(f"no drafter at {name_or_dir} (no config.json): {NO_DRAFTER}")
    try:
        if _find(name_or_dir, "mask_embedding.pt"):
            raise Refusal("it learnt its mask token in mask_embedding.pt, which nanodflash does not read: use another")
        config = config_from_json(json.loads(path.read_text(encoding="utf-8-sig")))
        config.target = config.target or local_target(path.parent)
        return config
    except Refusal as error:
        raise Refusal(f"cannot load the drafter {name_or_dir}: {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{name_or_dir} is damaged or not a DFlash drafter ({error}): check {path}") from error


def weight_files(name_or_dir: str | Path) -> list[str]:
    """The drafter's safetensors files, which are downloaded if it is on the hub."""
    try:
        files = safetensors_paths(locate(name_or_dir))
    except OSError as error:
        raise NotFound(f"cannot find the weights of {name_or_dir} ({error}): {NO_DRAFTER}") from error
    except (ValueError, KeyError) as error:
        raise _damaged(name_or_dir, error) from error
    if not files:
        raise NotFound(f"no drafter at {name_or_dir} (no model.safetensors): {NO_DRAFTER}")
    return files


def read_weights(
    name_or_dir: str | Path,
    like: dict[str, Tensor] | None = None,
    allow_missing: bool = False,
    config: DrafterConfig | None = None,
) -> dict[str, Tensor]:
    """If `like` is given, the weights must have its names and shapes. With `allow_missing`, some of them will do."""
    files = weight_files(name_or_dir)
    try:
        weights = {name: tensor for file in files for name, tensor in read_tensors(Path(file))}
    except (SafetensorError, FileNotFoundError) as error:  # the second is a shard that the index lists
        raise _damaged(name_or_dir, error) from error
    if isinstance(config, ImportedConfig):
        weights = config.our_weights(weights)
    if like is None:
        return weights

    extra = weights.keys() - like.keys()
    if extra:
        advice = "use another, or the model.py that it was trained with"
        raise Refusal(f"{name_or_dir} is a kind of drafter that nanodflash does not run, with {min(extra)}: {advice}")
    missing = like.keys() - weights.keys()
    if missing and not allow_missing:
        advice = "use the config.json and the model.py that it was trained with, or train that with --init_from"
        raise Refusal(f"{name_or_dir} has no {min(missing)}: {advice}")
    for name in weights:
        if name.endswith("codebook"):  # a row a token, and a fine-tuned target may have more tokens
            weights[name] = F.pad(weights[name], (0, 0, 0, len(like[name]) - len(weights[name])))
        if weights[name].shape != like[name].shape:
            advice = "use the config.json and the model.py that it was trained with"
            raise Refusal(f"{name_or_dir} has no {name} of shape {list(like[name].shape)}: {advice}")
    return weights


def _damaged(name_or_dir: str | Path, error: Exception) -> Refusal:
    return Refusal(f"the weights in {name_or_dir} are damaged ({error}): copy them again")


def write_drafter(
    folder: str | Path,
    config: DrafterConfig,
    weights: dict[str, Tensor],
    family: str | None,
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
) -> None:
    """Both files are written whole before either replaces an old one. `family` is the target's model_type."""
    config.check_native("save")
    folder = drafter_folder(Path(folder).expanduser())
    _check_free(folder, overwrite)
    weights = {  # copies, since safetensors refuses tied weights
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in weights.items()
    }
    stored: dict[str, Any] = config.to_json() | {"dtype": str(weights["norm.weight"].dtype).removeprefix("torch.")}
    if family and family.startswith("gemma4"):  # or llama.cpp would scale the embeddings as Gemma does
        stored["dflash_config"]["input_embedding_scale"] = config.input_embedding_scale
    with refusing(f"make room in {folder}, or save elsewhere"):
        folder.mkdir(parents=True, exist_ok=True)
        is_first_save = not (folder / "config.json").exists()
        with replacing(folder) as draft:
            weights_file = draft / "model.safetensors"
            config_file = draft / "config.json"
            write_tensors(weights_file, weights)
            config_file.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
            shutil.copymode(config_file, weights_file)  # safetensors leaves it private, and servers could not read it
    if is_first_save and family:
        for note in engine_notes(stored, family):
            say(note)


def _check_free(folder: Path, overwrite: bool) -> None:
    config_file = folder / "config.json"
    if holds(config_file, b'"model_type"') and not holds(config_file, b"DFlash"):
        raise Refusal(f"{folder} holds a model that is not a drafter: save to another folder")
    for name in DRAFTER_FILES:
        if (folder / name).exists() and not overwrite:
            raise Refusal(f"{folder} already has a {name}: save to another folder, or give overwrite=True")


def locate(name_or_dir: str | Path) -> str:
    """A folder or a hub name. A bundled drafter, such as pretrained/smollm2-135m, is found from any folder."""
    path = Path(name_or_dir).expanduser()
    if not path.exists() and path.parent == Path("pretrained") and (ROOT / path).is_dir():
        return str(ROOT / path)
    return str(drafter_folder(path))


def _find(name_or_dir: str | Path, file: str) -> Path | None:
    try:
        found = cached_file(locate(name_or_dir), file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None
