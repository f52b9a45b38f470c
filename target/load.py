"""Loading a checkpoint's weights through transformers, which runs no code from it."""

import re
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from common.messages import Refusal, refusing_errors, say
from target.info import TargetInfo, quantisation_of
from target.ondisk import files_to_leave, leave_on_disk

# How the settings of bitsandbytes, compressed-tensors, torchao and FP8 say that activations are rounded too.
ROUNDS_ACTIVATIONS = r"load_in_8bit': True|'input_activations': \{|DynamicActivation|'activation_scheme'"


def load_model(info: TargetInfo, device: torch.device, dtype: torch.dtype, lean: bool = False) -> Any:
    """If `lean`, weights that decoding has no use for may be left on disk."""
    name, config = info.name, info.whole_config
    auto: Any = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    scheme = quantisation_of(config)
    what = f"target {name}, quantised with {scheme.get('quant_method', 'bitsandbytes')}" if scheme else f"target {name}"
    place = {"": device} if scheme else None  # this needs accelerate, which only quantised models bring
    with refusing_errors(f"cannot load {what}: check its files, and the packages that it needs"):
        try:
            files = files_to_leave(info, device, dtype) if lean and not scheme else {}
            model, report = auto.from_pretrained(
                info.base,
                dtype="auto" if files else dtype,
                device_map=place,
                trust_remote_code=False,
                output_loading_info=True,
            )
            missing = {*report["missing_keys"], *(model.load_adapter(name).missing_keys if name != info.base else ())}
        except SafetensorError as error:
            raise Refusal(f"the weights of target {name} are damaged ({error}): download them again") from error
    if missing:  # transformers would leave them random
        raise Refusal(f"target {name} lacks {min(missing)}: use a whole language model")
    if files:
        if not files.keys() >= dict(model.named_parameters()).keys():  # transformers has renamed them
            return load_model(info, device, dtype)
        leave_on_disk(model, files)
    model.name_or_path = name  # an adapter's own, and not its base's
    return model if scheme else model.to(device)


def tell_limits(name: str, model: Any) -> None:
    """Where the text can be another than that of the model's own `generate`, refuse or say so."""
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        raise Refusal(f"the adapter of target {name} is switched on by tokens in the text: use an ordinary LoRA")
    mode = model.generation_config.get_generation_mode().value
    if mode not in ("greedy_search", "sample", "assisted_generation"):
        say(f"the generation config of {name} asks for {mode}, which is ignored: tokens are picked one by one")
    if re.search(ROUNDS_ACTIVATIONS, str(quantisation_of(model.config))):
        say(f"{name} quantises activations, so its results depend on the batch: the text may differ from generate's")
