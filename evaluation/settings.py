"""A setting that is given to sample.py or bench.py either takes effect or is refused."""

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from configurator import Settings
from data.template import ANY_PROMPT, MARK, is_shown_whole, render, style_of
from target.sampling import COLDEST


def unused_cutoffs(settings: Settings) -> dict[str, str]:
    """For `Settings.refuse_unused`: each setting that nothing would read, with the reason."""
    if settings.temperature < COLDEST:
        return dict.fromkeys(("top_k", "top_p", "min_p"), "temperature is 0, which is greedy")
    return {}


def check_template_takes(settings: Settings, tokenizer: Tokenizer) -> None:
    """Refuse a `thinking` or a `system` that the chat template would leave out of the prompt."""
    style = style_of(tokenizer)
    always_thinks = style.opens_thought(render(tokenizer, {"messages": [ANY_PROMPT]}))
    if settings.given("thinking") and not style.has_thinking_switch and settings.thinking != always_thinks:
        raise Refusal("thinking has no effect, as the target's chat template has no switch for it: leave it out")
    with_system = {"messages": [{"role": "system", "content": MARK}]}
    if settings.system is not None and not is_shown_whole(tokenizer, with_system):
        raise Refusal("system has no effect, as the target's chat template ignores a system prompt: leave it out")
