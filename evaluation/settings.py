"""A setting that is given to sample.py or bench.py either takes effect or is refused."""

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from configurator import Settings
from data.template import ANY_PROMPT, MARK, is_shown_whole, render, style_of
from target.sampling import COLDEST

FIXED_TREES = {"plain", "chain"}  # the methods that take no budget


def refuse_unused(settings: Settings, names: str, because: str) -> None:
    """Refuse the first of these settings, with spaces between them, that a flag or a config file has given."""
    for name in names.split():
        if settings.given(name) and getattr(settings, name) is not None:
            raise Refusal(f"{name} has no effect, as {because}: change that, or leave {name} out")


def check_cutoffs_are_used(settings: Settings) -> None:
    if settings.temperature < COLDEST:
        refuse_unused(settings, "top_k top_p min_p", "temperature is 0, which is greedy")


def check_template_takes(settings: Settings, tokenizer: Tokenizer) -> None:
    """Of `thinking` and `system`."""
    style = style_of(tokenizer)
    always_thinks = style.opens_thought(render(tokenizer, {"messages": [ANY_PROMPT]}))
    if not style.has_thinking_switch and settings.thinking != always_thinks:
        refuse_unused(settings, "thinking", "the target's chat template has no switch for it")
    if not is_shown_whole(tokenizer, {"messages": [{"role": "system", "content": MARK}]}):
        refuse_unused(settings, "system", "the target's chat template ignores a system prompt")
