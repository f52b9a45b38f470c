"""A run's work on made-up tokens and random weights, for the tools that count it or time it."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint.drafter import new_drafter
from common.devices import pick_dtype
from common.messages import Refusal
from configurator import Settings
from data.pack import Row
from model import Drafter
from target import Target
from target.batch import Batch
from target.decoder import PREFILL_CHUNK
from target.deltanet import Backlog
from target.supported import check_supported
from train import make_recipe
from training.optimizer import Optimizer
from training.ranks import Ranks
from training.settings import check_settings
from training.shape import drafter_config

# These say where a real run's work goes. A made-up run has no use for them.
OUTPUTS = ("out_dir", "overwrite", "prepare_only", "show_mask", "export", "wandb_project")


def check_made_up_run(settings: Settings) -> None:
    """Refuse what train.py would, and the flags that only a real run could follow."""
    check_settings(settings)
    unused = dict.fromkeys(OUTPUTS, "this tool trains nothing and writes nothing")
    if settings.init_from == "resume":
        del unused["out_dir"]  # the run's settings are read from there
    settings.refuse_unused(unused)


# ---------------------------------------------------------------------------------------------------------------------
# Models of the real shapes with random weights, for the tools that measure memory and time.

# The text models of the published config.json files, so that these need no download.
QWEN3 = dict(
    model_type="qwen3", vocab_size=151936, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8,
    head_dim=128, max_position_embeddings=40960, rope_parameters=dict(rope_type="default", rope_theta=1e6),
)  # fmt: skip
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-4B": dict(QWEN3, hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": dict(QWEN3, hidden_size=4096, intermediate_size=12288, tie_word_embeddings=False),
    "Qwen/Qwen3.6-27B": dict(
        model_type="qwen3_5_text", vocab_size=248320, hidden_size=5120, intermediate_size=17408, num_hidden_layers=64,
        full_attention_interval=4, num_attention_heads=24, num_key_value_heads=4, head_dim=256,
        linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_conv_kernel_dim=4, max_position_embeddings=262144, tie_word_embeddings=False,
        rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
    ),
}  # fmt: skip


def read_shape(name: str, layers: int | None = None) -> Any:
    """The config of the target's text model, cut to its first `layers` if that is given."""
    try:
        config = AutoConfig.for_model(**SHAPES[name]) if name in SHAPES else AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        advice = f"give a folder, a hub name, {' or '.join(SHAPES)}"
        raise Refusal(f"cannot read the config.json of target {name}: {advice}") from error
    check_supported(name, config)
    config = config.get_text_config()
    config.name_or_path = name
    if layers is not None:
        if not 2 <= layers <= config.num_hidden_layers:
            raise Refusal(f"target_layers is {layers}: give 2 to {config.num_hidden_layers}")
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    return config


def random_target(name: str, device: torch.device, dtype: str, layers: int | None = None, **options: Any) -> Target:
    """As `Target.from_pretrained`, but reads no weights and no tokenizer. Nothing ends its texts early."""
    if dtype == "auto" and device.type == "meta":  # the dry run stands for an H100
        dtype = "bfloat16"
    with device:
        language_model = AutoModelForCausalLM.from_config(read_shape(name, layers), dtype=pick_dtype(dtype, device))
    target = Target(language_model, **options)
    target.stop_ids = []
    return target


def zlab_drafter(drafter: Drafter) -> Any:
    """z-lab's class, from the dflash package, on the drafter's own parameters."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    kind = DFlash2DraftModel if drafter.config.selector_rank else DFlashDraftModel
    with drafter.target.device:
        theirs = kind(AutoConfig.for_model(**drafter.config.to_json()))
    ours = {name.replace("codebook", "codebook.weight"): value for name, value in drafter.named_parameters()}
    ours = {name: ours[name] for name in theirs.state_dict()}  # it has no MLPs on its codebooks
    theirs.load_state_dict(ours, assign=True)
    return theirs


# ---------------------------------------------------------------------------------------------------------------------
# A run's work on made-up tokens and random weights, for the tools that count it or time it.

TYPICAL = (2861, 970, 265)  # the documents of a typical row of 4,096 tokens


def row_length(target: Target, settings: Any, documents: int = 1) -> int:
    length = min(settings.row_length, target.max_length)
    least = max(4 * Backlog.LENGTH, 2 * documents)
    if length < least:
        raise Refusal(f"row_length is {length}: give {least} or more")
    return length


def made_up_row(target: Target, settings: Any, shares: tuple[int, ...] = TYPICAL) -> Row:
    """A full row, all of it answers, whose documents take these shares."""
    length = row_length(target, settings, len(shares))
    lengths = (torch.tensor(shares) * length // sum(shares)).clamp(min=1)
    lengths[0] += length - lengths.sum()
    tokens = torch.randint(target.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    return Row(tokens, torch.ones(1, length, dtype=torch.bool), lengths)


def full_batch(target: Target, settings: Any) -> Batch:
    """One that is writing data: every row is in use, and the longest has a few steps left."""
    capacity = row_length(target, settings)
    batch = Batch(target, settings.write_batch_size, capacity)
    temperature = float(np.max(settings.temperature))  # it may be a list
    batch.add(0, [0] * min(PREFILL_CHUNK + 1, capacity // 2), capacity, temperature)
    for row in range(1, settings.write_batch_size):
        batch.add(row, [0], capacity, temperature)
    batch.prefill()
    longest = batch.rows[0]
    length = min(capacity - 2 * Backlog.LENGTH, settings.max_new_tokens + 128)
    longest.sampler.answer = [0] * (length - len(longest.sampler.prompt))
    longest.cached = len(longest.tokens) - 1
    return batch


class FullestRank(Ranks):
    """Stands alone for the one of `size` ranks that keeps the largest share of the optimiser."""

    def __init__(self, size: int) -> None:
        if size < 1:
            raise Refusal(f"ranks is {size}: give 1 or more")
        self.size = size

    def shard(self, optimizer_class: Any, parameters: list[Any], **settings: Any) -> torch.optim.Optimizer:
        """As ZeroRedundancyOptimizer deals: the largest parameter first, each to the rank that has least."""

        def numbers(share: list[Tensor]) -> int:
            return sum(map(Tensor.numel, share))

        shares: list[list[Tensor]] = [[] for _ in range(self.size)]
        for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
            min(shares, key=numbers).append(parameter)
        return optimizer_class(max(shares, key=numbers), **settings)


class Step:
    """The three parts of train.py's step, on one of `settings.ranks` ranks."""

    def __init__(self, target: Target, settings: Any) -> None:
        torch.manual_seed(0)
        start = settings.but(init_from="scratch") if settings.init_from == "resume" else settings
        with target.device:
            self.drafter = new_drafter(drafter_config(target, start), target)
        self.drafter.soft_selector = settings.soft_selector
        self.optimizer = Optimizer(self.drafter, settings, FullestRank(settings.ranks))
        self.recipe = make_recipe(settings, settings.noise_start)
        self.update()  # the first makes the optimiser's state

    def states(self, row: Row) -> tuple[Tensor, Tensor]:
        return self.drafter.target.hidden_states(row.input_ids, self.drafter.config.target_layer_ids, row.lengths)

    def learn(self, row: Row, states: tuple[Tensor, Tensor], anchors: Tensor | None = None) -> None:
        rng = torch.Generator().manual_seed(0)
        loss, parts = self.drafter(*states, *row, anchors=anchors, recipe=self.recipe, generator=rng)
        (loss * parts["weight"]).backward()

    def update(self) -> None:
        """At a rate of 0, so that all steps see the same weights."""
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        self.optimizer.step(0.0)
        self.drafter.zero_grad(set_to_none=False)


# ---------------------------------------------------------------------------------------------------------------------
# Clocks for a real device.


def clock() -> float:
    """In milliseconds, once the device has done all that it was given."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return 1000 * time.perf_counter()


def milliseconds(function: Callable[[], Any], repeats: int = 5) -> float:
    """The median of some calls, after one that warms up."""
    ends = []
    for _ in range(1 + repeats):
        function()
        ends.append(clock())
    return median(end - start for start, end in pairwise(ends))
