"""Write a folder that MNN's DFlash runtime loads. docs/mnn.md has the details.

python -m tools.export_mnn --drafter=out --folder=out/mnn            # a Llama or Qwen3 target is written too
python -m tools.export_mnn --drafter=out --folder=model --overwrite  # into a folder that MNN's llmexport.py made
python -m tools.export_mnn --drafter=out --timed --threads=2         # also MNN's speed, with and without the drafter

Each part of a model is restated as a small PyTorch module with the inputs that MNN sends, and traced.
"""

import json
import os
import struct
import subprocess
import sys
import time
import warnings
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import configurator
from checkpoint.config import DrafterConfig
from checkpoint.files import read_config
from checkpoint.locate import default_drafter, target_of
from common.files import DRAFT, replacing
from common.messages import Refusal, say
from configurator import Settings
from evaluation.scores import table
from model import Drafter, View, block_mask
from target import Target
from target.info import TargetInfo

# the models
drafter: str | None = None  # a folder or a hub name; by default the one in out_dir
target: str | None = None  # by default the one that the drafter was trained for
out_dir = "out"  # where train.py left its drafter
# the export
folder = "out/mnn"  # a new or empty folder
overwrite = False  # replace an earlier export, or the drafter in a folder that MNN's exporter made
bits = 32  # for the drafter's layers: 32, 16, 8 or 4; fc always keeps 32
head_bits: int | None = None  # gives the drafter's head a module and a precision of its own; by default it is fused
target_bits = 32  # for the target, if it is written
shortlist: int | None = None  # cut the drafter's head to this many first token ids, 0 for all; by default its own
# timing the export in MNN's engine
timed = False  # print the tokens a second with and without the drafter, and whether the texts agree
prompts: list[str] | None = None  # by default three examples
max_new_tokens = 128  # the longest answer
threads = 4  # give no more than there are free cores

# ---------------------------------------------------------------------------------------------------------------------
# A PyTorch module becomes an MNN file: traced to ONNX, then put through MNN's native converter.

MNN_VERSION = "3.6.1"  # later sources have another drafter interface
ONNX_OPSET = 15


def check_installed() -> None:
    advice = f"pip install MNN=={MNN_VERSION} onnx"
    try:
        installed = metadata.version("MNN")
        metadata.version("onnx")  # any version will do
    except metadata.PackageNotFoundError as error:
        raise Refusal(f"the package {error.name} is missing: {advice}") from error
    if installed != MNN_VERSION:
        raise Refusal(f"MNN {installed} is installed, but this is written for {MNN_VERSION}: {advice}")


class CachedAttention(torch.autograd.Function):
    """Marks the place of MNN's causal attention, which owns the cache. A trace needs only the shape of its result."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return queries.flatten(2)  # [1, S, heads, size] -> [1, S, heads * size]

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        node = graph.op("nanodflash::CachedAttention", *inputs)
        return node.setType(inputs[0].type().with_sizes([1, None, None]))


def write_module(
    path: Path,
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    varying: dict[str, list[int]],
    bits: int,
) -> None:
    """Write the graph to `path` and its weights beside it. `varying` names the axes whose length changes."""
    torch.onnx.register_custom_op_symbolic("aten::rms_norm", _rms_norm, ONNX_OPSET)
    torch.onnx.register_custom_op_symbolic("aten::__iand_", lambda graph, *pair: graph.op("And", *pair), ONNX_OPSET)
    with TemporaryDirectory(dir=path.parent) as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = Path(scratch, "traced.onnx")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(traced),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=varying,
            opset_version=ONNX_OPSET,
            dynamo=False,
        )
        options = ["--allowCustomOp", "--saveExternalData", *_precision_options(bits)]
        _convert("ONNX", traced, "--MNNModel", path, scratch, *options)
        if b"CachedAttention" in path.read_bytes():
            _insert_attention(path, scratch)


def _precision_options(bits: int) -> list[str]:
    if bits == 32:
        return []
    if bits == 16:
        return ["--fp16"]
    return [f"--weightQuantBits={bits}", "--weightQuantBlock=64"]


def _insert_attention(path: Path, scratch: str) -> None:
    """ONNX cannot name MNN's attention, but the graph's JSON form can. The weights stay in their own file."""
    listing = Path(scratch, "graph.json")
    _convert("MNN", path, "--JsonFile", listing, scratch)
    graph = json.loads(listing.read_text())
    for op in graph["oplists"]:
        if op.get("main", {}).get("type") == "CachedAttention":
            op.update(type="Attention", main_type="AttentionParam", main={"kv_cache": True})
    listing.write_text(json.dumps(graph))
    _convert("JSON", listing, "--MNNModel", path, scratch)


def _rms_norm(graph: Any, x: Any, shape: Any, weight: Any, eps: Any) -> Any:
    """RMSNorm as ONNX operations, since this opset has none. MNN fuses exactly this pattern into one operation."""
    two = graph.op("Constant", value_t=torch.tensor(2.0))
    one = graph.op("Constant", value_t=torch.tensor(1.0))
    variance = graph.op("ReduceMean", graph.op("Pow", x, two), axes_i=[-1])
    epsilon = graph.op("Constant", value_t=eps.node().t("value").float())
    scale = graph.op("Div", one, graph.op("Sqrt", graph.op("Add", variance, epsilon)))
    return graph.op("Mul", weight, graph.op("Mul", x, scale))


def _convert(source_format: str, source: Path, result_flag: str, result: Path, scratch: str, *options: str) -> None:
    """Call the library behind the `mnnconvert` command, because the command installs a package and reports usage.

    The library is loud, leaves files where it runs and returns True on failure, so it gets its own process and folder.
    """
    result.unlink(missing_ok=True)
    command = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
    command += ["-f", source_format, "--modelFile", str(source), result_flag, str(result), *options]
    run = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    if run.returncode or not result.exists():
        last_output = " ".join((run.stdout + run.stderr).split())[-300:]
        raise Refusal(f"MNN's converter failed on {result.name} ({last_output}): check for free memory and disk space")


# ---------------------------------------------------------------------------------------------------------------------
# A Llama or Qwen3 target

USE_LLMEXPORT = "export it with MNN's llmexport.py --dflash_path, as in docs/mnn.md, and give that folder as --folder"


class TargetGraph(nn.Module):
    """transformers' own layers around MNN's attention."""

    def __init__(self, target: Target, layer_ids: list[int]) -> None:
        super().__init__()
        self.body = target.body
        self.head = target.head
        self.layer_ids = layer_ids

    def forward(self, embeddings: Tensor, mask: Tensor, positions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Logits from position `first` on, and the tapped states [1, S, K*H]."""
        x = embeddings.reshape(1, -1, self.body.config.hidden_size)
        rotary = self.body.rotary_emb
        # the converter's JSON keeps six decimals, so the frequencies go through it a million times larger
        angles = (positions[..., None].float() * 1e-6) * (rotary.inv_freq.repeat(2) * 1e6)
        rope = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        outputs = []
        for layer in self.body.layers:
            x = x + self._attend(layer.self_attn, layer.input_layernorm(x), rope, mask)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            outputs.append(x)
        logits = self.head(self.body.norm(x[:, first.long() :]))
        return logits, torch.cat([outputs[i] for i in self.layer_ids], dim=-1)

    def _attend(self, attention: Any, x: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor) -> Tensor:
        queries, keys, values = (
            projection(x).reshape(1, -1, projection.out_features // attention.head_dim, attention.head_dim)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):  # Qwen3
            queries = attention.q_norm(queries)
            keys = attention.k_norm(keys)
        queries, keys = apply_rotary_pos_emb(queries, keys, *rope, unsqueeze_dim=2)
        return attention.o_proj(CachedAttention.apply(queries, keys, values, mask))


def check_target(info: TargetInfo, will_write: bool) -> None:
    """Refuse a target that MNN cannot verify with. If we `will_write` it, also one that TargetGraph does not cover."""
    if info.is_recurrent:
        raise Refusal(f"MNN cannot take a rejected draft out of the recurrent layers of {info.name}: use sample.py")
    if not will_write:
        return
    family = info.config.model_type
    if family not in ("llama", "qwen3"):
        raise Refusal(f"only Llama and Qwen3 targets are written here, and this is {family}: {USE_LLMEXPORT}")
    if getattr(info.config, "sliding_window", None):
        raise Refusal(f"{info.name} has sliding windows: {USE_LLMEXPORT}")


def write_target(folder: Path, target: Target, layer_ids: list[int], bits: int) -> dict[str, Any]:
    """Write the target's files, and return its entries for config.json."""
    config = target.config
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer, and MNN needs one: add its files to that folder")
    (folder / "tokenizer.mtok").write_bytes(pack_tokenizer(target.tokenizer, target.stop_ids))
    embeddings = target.embedding.weight.bfloat16().view(torch.int16)  # numpy has no bf16
    embeddings.numpy().tofile(folder / "embeddings_bf16.bin")
    sizes = {"hidden_size": config.hidden_size, "layer_nums": config.num_hidden_layers, "attention_mask": "float"}
    (folder / "llm_config.json").write_text(json.dumps(sizes, indent=2) + "\n")

    inputs = {  # an example of 3 tokens, to trace
        "input_ids": torch.zeros(3, 1, config.hidden_size),  # embeddings, in spite of the name
        "attention_mask": torch.zeros(1, 1, 3, 3),
        "position_ids": torch.arange(3, dtype=torch.int32)[None],
        "logits_index": torch.tensor([-1], dtype=torch.int32),
    }
    varying = {"input_ids": [0], "attention_mask": [2, 3], "position_ids": [1]}
    write_module(folder / "llm.mnn", TargetGraph(target, layer_ids), inputs, ["logits", "hidden_states"], varying, bits)
    return {
        "llm_model": "llm.mnn",
        "llm_weight": "llm.mnn.weight",
        "tokenizer_file": "tokenizer.mtok",
        "backend_type": "cpu",
        "sampler_type": "greedy",  # MNN verifies greedily, whatever picked the first token
        "precision": "high",
        "memory": "high",  # "low" quantises activations, and then the text can differ from plain decoding
        "jinja": {"context": {"enable_thinking": False}},  # as MNN has it with a drafter, so also without one
    }


# ---------------------------------------------------------------------------------------------------------------------
# The target's tokenizer, as an .mtok file: three lines of text, then little-endian records that each start with a tag

MTOK_MAGIC = "430 4"  # the first line
# MNN's tags
NO_NORMALIZER = 0
SPLIT_BYTE_LEVEL = 1
SPLIT_DIGITS = 2
SPLIT_REGEX = 4
SPLIT_SEQUENCE = 6
BPE_MODEL = 0
BYTE_LEVEL_DECODER = 0
NO_FLAGS = 0


def pack_tokenizer(tokenizer: Any, stop_ids: list[int]) -> bytes:
    spec = json.loads(tokenizer.backend_tokenizer.to_str())  # as in tokenizer.json
    kinds = [(spec[part] or {}).get("type") for part in ("normalizer", "model", "decoder")]
    if kinds not in ([None, "BPE", "ByteLevel"], ["NFC", "BPE", "ByteLevel"]):
        raise Refusal(f"the target's tokenizer is not plain byte-level BPE: {USE_LLMEXPORT}")
    start_ids = [] if tokenizer.chat_template else tokenizer.encode("")  # a template writes the start token itself
    listed_ids = " ".join(map(str, stop_ids + start_ids))
    header = f"{MTOK_MAGIC}\n0 {len(stop_ids)} {len(start_ids)}\n{listed_ids}\n"
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    # MNN would print a stop token that was drafted, so those get an empty text.
    silent_ids = {token["id"] for token in spec["added_tokens"]} & set(stop_ids)
    records = [
        header.encode(),
        bytes([NO_NORMALIZER]),
        _pack_pre_tokenizer(spec["pre_tokenizer"] or {}),
        _pack_bpe(tokenizer.get_vocab(), spec["model"]["merges"], silent_ids),
        bytes([BYTE_LEVEL_DECODER]),
        _pack_added_tokens(spec["added_tokens"]),
        _pack_text(template, length_format="<I"),
        _pack_text(tokenizer.eos_token or ""),
        bytes([NO_FLAGS]),
        _pack_text(tokenizer.bos_token or ""),
    ]
    return b"".join(records)


def _pack_pre_tokenizer(spec: dict[str, Any]) -> bytes:
    match spec:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return bytes([SPLIT_BYTE_LEVEL, spec["use_regex"]])
        case {"type": "Digits", "individual_digits": True}:
            return bytes([SPLIT_DIGITS, True])
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return bytes([SPLIT_REGEX]) + _pack_text(pattern) + bytes([0, 0])  # 0, 0: not inverted, and isolated
        case {"type": "Sequence", "pretokenizers": steps}:
            return struct.pack("<BI", SPLIT_SEQUENCE, len(steps)) + b"".join(map(_pack_pre_tokenizer, steps))
    raise Refusal(f"the target's tokenizer splits text in an unsupported way ({spec}): {USE_LLMEXPORT}")


def _pack_bpe(id_of: dict[str, int], merges: list[list[str]], silent_ids: set[int]) -> bytes:
    """The sizes, then every id sorted by its text, then the merges sorted by their pair of ids."""
    text_of = {token: text for text, token in id_of.items() if token not in silent_ids}
    vocab_size = max(id_of.values()) + 1
    vocabulary = sorted((text_of.get(token, ""), token) for token in range(vocab_size))
    ranked_pairs = sorted((id_of[left], id_of[right], rank) for rank, (left, right) in enumerate(merges))
    byte_fallback = False
    maps_bytes = False  # the pre-tokenizer has done that
    records = [struct.pack("<BIBBI", BPE_MODEL, vocab_size, byte_fallback, maps_bytes, len(merges))]
    records += [_pack_text(text) + struct.pack("<I", token) for text, token in vocabulary]
    records += [struct.pack("<III", *pair) for pair in ranked_pairs]
    return b"".join(records)


def _pack_added_tokens(tokens: list[dict[str, Any]]) -> bytes:
    records = [struct.pack("<I", len(tokens))]
    for token in tokens:
        records.append(struct.pack("<IBBB", token["id"], token["special"], token["lstrip"], token["rstrip"]))
        records.append(_pack_text(token["content"]))
    return b"".join(records)


def _pack_text(text: str, length_format: str = "<H") -> bytes:
    return struct.pack(length_format, len(text.encode())) + text.encode()


# ---------------------------------------------------------------------------------------------------------------------
# The drafter

MASKED = -3e4  # added to the score of a key that is not seen; it fits in fp16


class DrafterGraph(nn.Module):
    """One round of drafting. MNN has no KV cache for a drafter and sends a mask of zeros, so both are made here."""

    def __init__(self, drafter: Drafter, head: nn.Module) -> None:
        super().__init__()
        self.drafter = drafter
        self.head = head

    def forward(
        self, block: Tensor, context: Tensor, zero_mask: Tensor, block_positions: Tensor, all_positions: Tensor
    ) -> Tensor:
        """block [1, B, H], context [1, C, H], block_positions [1, B], and all_positions [1, C + B], context first."""
        config = self.drafter.config
        x = block * config.input_embedding_scale
        block_rope = self.drafter.rope(block_positions[0].float())
        context_length = torch.as_tensor(context.shape[1])  # as a tensor, so that the trace does not fix it
        layer: Any
        for layer in self.drafter.layers:
            # A sliding layer projects only its window. Without the clamp, MNN would wrap a negative start around.
            start = (context_length - layer.window).clamp(min=0) if layer.window else 0
            context_positions = all_positions[0, start : -config.block_size]
            context_rope = self.drafter.rope(context_positions.float())
            keys_values = layer.self_attn.keys_values(context[:, start:], context_rope)
            document_start = all_positions[0, :1]
            visible = block_mask(context_positions, block_positions, document_start, layer.causal, layer.window)
            mask = zero_mask[0, 0, :, :1] + MASKED * (1 - visible.float())  # the trace would drop an unused input
            x = layer(x, block_rope, [View(keys_values, mask)])
        return self.head(self.drafter.norm(x))


def write_drafter(path: Path, drafter: Drafter, head_rows: int, bits: int, head_bits: int | None) -> dict[str, Any]:
    """Write the drafter's files, and return its entries for config.json.

    The head scores the first `head_rows` token ids, or all for 0.
    """
    config = drafter.config
    block_size = config.block_size
    length = 3  # of the example context that is traced
    projection = nn.Sequential(drafter.fc, drafter.hidden_norm)
    inputs = {"target_hidden": torch.zeros(1, length, drafter.fc.in_features)}
    write_module(path / "dflash_fc.mnn", projection, inputs, ["context_hidden"], {"target_hidden": [1]}, bits=32)

    # The head's multiplier and soft cap are left out: MNN takes the argmax, which they do not move.
    head = nn.Linear(config.hidden_size, 1, bias=False)
    head.weight = nn.Parameter(drafter.target.head.weight[: head_rows or None].float().clone())
    block = torch.zeros(1, block_size, config.hidden_size)
    positions = torch.arange(length + block_size, dtype=torch.int32)[None]
    inputs = {
        "noise_embedding": block,
        "context_hidden": torch.zeros(1, length, config.hidden_size),
        "attention_mask": torch.zeros(1, 1, block_size, length + block_size),
        "q_position_ids": positions[:, length:].clone(),
        "k_position_ids": positions,
    }
    varying = {"context_hidden": [1], "attention_mask": [3], "k_position_ids": [1]}
    if head_bits is None:
        write_module(path / "dflash.mnn", DrafterGraph(drafter, head), inputs, ["logits"], varying, bits)
    else:
        headless = DrafterGraph(drafter, nn.Identity())
        write_module(path / "dflash.mnn", headless, inputs, ["hidden_states"], varying, bits)
        write_module(path / "dflash_lmhead.mnn", head, {"hidden_states": block}, ["logits"], {}, head_bits)
    return {
        "speculative_type": "dflash",
        "hidden_states": True,
        "dflash_model": "dflash.mnn",
        "dflash_fc": "dflash_fc.mnn",
        "dflash_lmhead": "" if head_bits is None else "dflash_lmhead.mnn",
        "dflash_block_size": block_size,
        "dflash_mask_token_id": config.mask_token_id,
        "dflash_target_layer_ids": config.target_layer_ids,
    }


# ---------------------------------------------------------------------------------------------------------------------
# Timing an export

REPEATS = 3  # of each prompt, with and without the drafter in turn; the fastest counts
EXAMPLES = [
    "A baker makes 12 trays of 8 rolls and sells 70 of the rolls. How many rolls are left?",
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue?",
]


def load_engine(path: Path, drafting: bool, **overrides: Any) -> Any:
    """MNN's engine, good for one prompt: with a drafter it keeps the last text's context, even after a reset."""
    from _mnncengine import llm  # its wrapper, MNN.llm, drops results and the limit on tokens

    engine = llm.create(str(path / "config.json"))
    settings = {"sampler_type": "greedy", "jinja": {"context": {"enable_thinking": False}}, **overrides}
    if not drafting:
        settings |= {"speculative_type": "", "hidden_states": False}
    engine.set_config(json.dumps(settings))
    if not engine.load():
        raise Refusal(f"MNN cannot load {path}: export it again")
    return engine


def timed_answer(path: Path, prompt: str, limit: int, drafting: bool) -> tuple[list[int], float]:
    """The tokens, and how many came in a second, prefill included."""
    engine = load_engine(path, drafting, thread_num=threads, memory="high")
    ids = engine.tokenizer_encode(engine.apply_chat_template(prompt))
    counted = limit - 1 if drafting else limit  # with a drafter, MNN does not count the first token
    start = time.perf_counter()
    tokens = engine.generate(ids, max(1, counted))[:limit]  # a drafted round can run past a stop token
    return tokens, len(tokens) / (time.perf_counter() - start)


def time_prompt(path: Path, prompt: str) -> dict[str, Any]:
    plain_speeds = []
    drafted_speeds = []
    same_text = "yes"
    for _ in range(REPEATS):
        expected, speed = timed_answer(path, prompt, max_new_tokens, drafting=False)
        plain_speeds.append(speed)
        tokens, speed = timed_answer(path, prompt, len(expected), drafting=True)
        drafted_speeds.append(speed)
        if tokens != expected:
            same_text = "NO"
    return {
        "prompt": prompt[:40],
        "tokens": len(expected),
        "plain tokens/s": max(plain_speeds),
        "with the drafter": max(drafted_speeds),
        "speed-up": max(drafted_speeds) / max(plain_speeds),
        "same text": same_text,
    }


def print_speeds(path: Path) -> None:
    """MNN logs to standard output. So the table gets a copy of that stream, and the stream itself goes to stderr."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        print(table([time_prompt(path, prompt) for prompt in prompts or EXAMPLES]), file=results)


# ---------------------------------------------------------------------------------------------------------------------
# The folder


def read_llmexport_config(path: Path, config: DrafterConfig) -> dict[str, Any]:
    """The config.json of a folder that MNN's llmexport.py made, once its target is found to fit the drafter.

    Empty for a new folder, and for an earlier export of ours.
    """
    if not (path / "config.json").exists():
        if (path / "llm.mnn").exists():
            raise Refusal(f"{path} has an llm.mnn but no config.json: restore that, or give a new --folder")
        if any(not file.name.startswith(DRAFT) for file in path.glob("*")):
            raise Refusal(f"{path} holds files that are no MNN export: give a new or empty --folder")
        return {}
    settings = _read_json(path / "config.json")
    if "nanodflash_target" in settings:
        return {}
    if not (path / settings.get("llm_model", "llm.mnn")).exists():
        raise Refusal(f"{path} has a config.json but no MNN model: give a new --folder")
    tapped = settings.get("dflash_target_layer_ids", [])
    needed = config.target_layer_ids
    if tapped != needed:
        raise Refusal(f"the target in {path} puts out layers {tapped}, but the drafter reads {needed}: {USE_LLMEXPORT}")
    sizes = _read_json(path / settings.get("llm_config", "llm_config.json"))
    if (sizes.get("hidden_size"), sizes.get("layer_nums")) != (config.hidden_size, config.num_target_layers):
        raise Refusal(f"the target in {path} has another width or depth than the drafter's target: {USE_LLMEXPORT}")
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_text(encoding="utf-8-sig"))}  # a TypeError unless it is a JSON object
    except (ValueError, TypeError) as error:
        raise Refusal(f"{path} is damaged ({error}): repair it, or give a new --folder") from error


def main(settings: Settings) -> None:
    check_installed()
    if not {bits, target_bits, head_bits} <= {32, 16, 8, 4, None}:
        raise Refusal("bits, head_bits and target_bits must each be 32, 16, 8 or 4")
    if min(max_new_tokens, threads) < 1 or not all(prompts or EXAMPLES):
        raise Refusal("max_new_tokens and threads must be 1 or more, and each of prompts must have some text")
    if not timed:
        settings.refuse_unused(dict.fromkeys(("prompts", "max_new_tokens", "threads"), "timed is off"))
    if settings.drafter:
        settings.refuse_unused({"out_dir": "drafter is given"})
    name = settings.drafter or default_drafter(out_dir)
    path = Path(folder).resolve()
    config = read_config(name)
    config.check_native("export")
    head_rows = config.shortlist if shortlist is None else shortlist
    if head_rows < 0:
        raise Refusal("shortlist is negative: give a number of token ids, or 0 for all")
    entries = read_llmexport_config(path, config)
    if any(path.glob("dflash*.mnn")) and not overwrite:
        raise Refusal(f"{path} already holds a drafter: give a new --folder, or add --overwrite=True")
    writes_target = not entries
    if not writes_target:
        settings.refuse_unused({"target_bits": f"{path} keeps the target that MNN's exporter wrote"})
    info = target_of(name, settings.target)
    check_target(info, writes_target)
    dtype = "float32" if writes_target else "bfloat16"  # a target that is not written only lends its head
    target = Target.from_pretrained(info, "cpu", dtype, kernel=False)  # a trace cannot follow the kernel
    drafter = Drafter.from_pretrained(name, target, dtype=torch.float32)

    path.mkdir(parents=True, exist_ok=True)
    with replacing(path) as staging:  # a failure leaves the folder as it was
        if writes_target:
            entries = write_target(staging, target, config.target_layer_ids, target_bits)
            entries["nanodflash_target"] = target.identity  # its name may be a path, and this folder is shipped
        entries |= write_drafter(staging, drafter, head_rows, bits, head_bits)
        (staging / "config.json").write_text(json.dumps(entries, indent=2, ensure_ascii=False) + "\n", "utf-8")
    if config.selector_rank:
        say("DFlash 2's selector is left out: MNN takes each slot's best token on its own")
    if 0 < head_rows < config.vocab_size:
        say(f"Only the first {head_rows} token ids are drafted; --shortlist=0 keeps the whole head")
    print(path / "config.json", flush=True)
    if timed:
        print_speeds(path)


if __name__ == "__main__":
    configurator.run(main, globals())
