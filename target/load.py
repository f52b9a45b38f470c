"""Loading a checkpoint's weights through transformers, which runs no code from it, and telling what to expect."""

import re
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from common.messages import Refusal, refusing_errors, say
from target.info import TargetInfo
from target.inspection import ignored_generation_mode, is_quantised
from target.supported import quantisation_of

# How the settings of bitsandbytes, compressed-tensors, torchao and FP8 say that activations are quantised too.
QUANTISES_ACTIVATIONS = r"load_in_8bit': True|'input_activations': \{|DynamicActivation|'activation_scheme'"
UNPACKED = "so it needs as much memory as the unquantised model. A bitsandbytes checkpoint stays small"


def load_model(info: TargetInfo, device: torch.device, dtype: torch.dtype, kernel: bool = False) -> Any:
    """For the `kernel`, an fp32 model's matrices may stay in the checkpoint's 16 bits: see fast/weights.py."""
    quantisation = quantisation_of(info.whole_config)
    subject = f"target {info.name}"
    if quantisation:
        subject += f", quantised with {quantisation.get('quant_method', 'bitsandbytes')}"
    with refusing_errors(f"cannot load {subject}: check its files, and the packages that it needs"):
        try:
            if quantisation:
                return _load_quantised(info, device, dtype)
            return _load_unquantised(info, device, dtype, kernel)
        except SafetensorError as error:
            raise Refusal(f"the weights of target {info.name} are damaged ({error}): download them again") from error


def _load_unquantised(info: TargetInfo, device: torch.device, dtype: torch.dtype, kernel: bool) -> PreTrainedModel:
    if kernel and dtype == torch.float32:
        from fast.weights import load_narrow

        if model := load_narrow(info, _from_pretrained):
            return model
    model = _from_pretrained(info, dtype=dtype).to(device)
    _copy_mapped_weights(model)
    return model


def _load_quantised(info: TargetInfo, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    # Quantised layers cannot all be moved or copied afterwards. device_map needs the accelerate package.
    model = _from_pretrained(info, dtype=dtype, device_map={"": device}, disable_mmap=device.type == "cpu")
    if not is_quantised(model):  # as for MXFP4 and FP8 on a device that lacks their kernels
        say(f"transformers has unpacked {info.name} for this device, {UNPACKED}")
    return model


def _from_pretrained(info: TargetInfo, **options: Any) -> Any:
    """The model, with its adapter if it has one."""
    auto_class = _auto_class(info.whole_config)
    model, report = auto_class.from_pretrained(info.base, trust_remote_code=False, output_loading_info=True, **options)
    missing = set(report["missing_keys"])
    if info.name != info.base:
        missing.update(model.load_adapter(info.name).missing_keys)
    if missing:  # transformers would leave them random
        raise Refusal(f"target {info.name} lacks {min(missing)}: use a whole language model")
    model.name_or_path = info.name  # an adapter's own, and not its base's
    return model


def _auto_class(config: PreTrainedConfig) -> Any:
    """AutoModelForCausalLM where it will do, since it can leave out a vision tower.

    It also renames `model.language_model.layers` to `model.layers`, and a quantisation config that lists layers by
    their first names would then match none.
    """
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    if hasattr(config, "vision_config") and "language_model" in str(quantisation_of(config)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _copy_mapped_weights(model: PreTrainedModel) -> None:
    """A weight that needed no conversion is still a memory map, which would change or vanish with its file."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_mapped = not tensor.untyped_storage().resizable()
        if is_mapped:
            tensor.data = tensor.data.clone()


def tell_limits(name: str, model: PreTrainedModel) -> None:
    """Refuse, or say so, where the text can differ from that of the model's own `generate` or the memory surprise."""
    for adapter_config in getattr(model, "peft_config", {}).values():
        if getattr(adapter_config, "alora_invocation_tokens", None):
            raise Refusal(f"the adapter of target {name} is switched on by tokens in the text: use an ordinary LoRA")
    mode = ignored_generation_mode(model)
    if mode:
        say(f"the generation config of {name} asks for {mode}, which is ignored wherever nanodflash picks the tokens")
    quantisation = quantisation_of(model.config)
    if re.search(QUANTISES_ACTIVATIONS, str(quantisation)):
        say(f"{name} quantises activations, so its results depend on the batch: the text may differ from generate's")
    if quantisation.get("quant_method") == "compressed-tensors" and not quantisation.get("use_optimized_inference"):
        say(f"compressed-tensors unpacks {name} in its first pass, {UNPACKED}")
