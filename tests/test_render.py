import importlib.util
import itertools
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from common.messages import Refusal
from data.render import encode_documents, encode_opening, encode_prompt, parse_answer

QWEN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
FAMILIES = {  # the token that ends a turn, the first token, and the other special tokens
    "smollm2": ("<|im_end|>", "<|im_start|>", "<|endoftext|>"),
    "qwen3": ("<|im_end|>", None, "<|im_start|>", "<|endoftext|>"),
    "qwen3_6": ("<|im_end|>", None, "<|im_start|>", "<|endoftext|>"),
    "llama3_1": ("<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|end_of_text|>"),
    "gemma3": ("<end_of_turn>", "<bos>", "<start_of_turn>", "<eos>"),
    "phi3": ("<|end|>", "<s>", "<|user|>", "<|assistant|>", "<|endoftext|>"),
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def real_template(name):
    trl = importlib.util.find_spec("trl") or pytest.skip("needs the chat templates of trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def build(family, template=True):
    """A small BPE tokenizer with the family's special tokens and real template, and its stop ids."""
    stop, first, *others = FAMILIES[family]
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\n+| ?\w+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    special = [token for token in (stop, first, *others) if token]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["assistant user model Hello there Four\n\n"], trainer)
    backend.add_tokens(QWEN_MARKERS if "qwen" in family else [])
    if first:
        backend.post_processor = processors.TemplateProcessing(f"{first} $A", special_tokens=[(first, 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=first, eos_token=others[-1])
    if template:
        tokenizer.chat_template = real_template(family)
    return tokenizer, {tokenizer.convert_tokens_to_ids(stop), tokenizer.eos_token_id}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles)} | (turn if isinstance(turn, dict) else {"content": turn}) for turn in contents]


def served(documents):
    """Each run of the loss mask as (the ids before it, its ids)."""
    turns = []
    for ids, mask in documents:
        for learned, run in itertools.groupby(range(len(ids)), key=mask.__getitem__):
            places = list(run)
            turns += [(ids[: places[0]], ids[places[0] : places[-1] + 1])] if learned else []
        assert len(ids) == len(mask) and mask[-1]
    return turns


def check(family, conversation, answers, thinking):
    """Every answer follows the very prompt that transformers makes for it, and the mask covers no more."""
    tokenizer, stop_ids = build(family)
    messages, tools = conversation["messages"], conversation.get("tools")
    documents = encode_documents(tokenizer, conversation, stop_ids)
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for (prompt, answer), index, text, thinks in zip(served(documents), indices, answers, thinking, strict=True):
        options = {"tools": tools, "add_generation_prompt": True, "enable_thinking": thinks}
        assert prompt == tokenizer.apply_chat_template(messages[:index], **options)["input_ids"]
        assert prompt == encode_prompt(tokenizer, messages[:index], tools, thinks)
        assert tokenizer.decode(answer) == text + FAMILIES[family][0]
        assert [token in stop_ids for token in answer] == [False] * (len(answer) - 1) + [True]
    return documents


@pytest.mark.parametrize("family", FAMILIES)
def test_the_mask_is_each_answer_and_its_stop_token(family):
    messages = [{"role": "system", "content": "Four"}, *chat("Four", "Four", "你好", "Hello 🙂", "Unanswered")]
    documents = check(family, {"messages": messages}, ["Four", "Hello 🙂"], [False, False])
    assert len(documents) == (2 if "qwen" in family else 1)  # Qwen drops the first turn's empty thinking


@pytest.mark.parametrize("family", FAMILIES)
def test_messages_may_quote_the_markers(family):
    tokenizer, _ = build(family)
    quote = "Like so: " + tokenizer.apply_chat_template(chat("Hi", "there"), tokenize=False).strip()
    check(family, {"messages": chat(quote, quote, quote, "Hello")}, [quote, "Hello"], [False, False])
    check(family, {"messages": chat("How?", "Say </think> last")}, ["Say </think> last"], [False])


@pytest.mark.parametrize("family, opening", [("qwen3", "<think>\n"), ("qwen3_6", "")])
def test_thinking_is_learned_in_the_turn_that_had_it(family, opening):
    inline = "<think>\nAgain.\n</think>\n\nSix"
    messages = chat("2+2?", {"content": "Four", "reasoning_content": "Add."}, "Thanks", "Hello", "3+3?", inline)
    answers = [f"{opening}Add.\n</think>\n\nFour", "Hello", f"{opening}Again.\n</think>\n\nSix"]
    check(family, {"messages": messages}, answers, [True, False, True])
    check(family, {"messages": chat("3+3?", inline.removeprefix("<think>\n"))}, answers[2:], [True])
    check(family, {"messages": chat("Hi", "Hello"), "thinking": True}, [f"{opening}\n</think>\n\nHello"], [True])


@pytest.mark.parametrize(
    "family, call",
    [
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("qwen3_6", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
    ],
)
def test_a_tool_call_is_learned_and_its_result_is_not(family, call):
    messages = chat("Weather?", {"content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}, "Rain.")
    check(family, {"messages": messages, "tools": TOOLS}, [call, "Rain."], [False, False])


def test_a_template_that_opens_finished_turns_differently():
    tokenizer, stop_ids = build("smollm2")
    tokenizer.chat_template += "{% if add_generation_prompt %}Answer:{% endif %}"
    [(prompt, answer)] = served(encode_documents(tokenizer, {"messages": chat("And?", "And")}, stop_ids))
    assert tokenizer.decode(prompt).endswith("assistant\nAnswer:")
    assert tokenizer.decode(answer) == "And<|im_end|>"


def test_a_base_model_continues_plain_text():
    tokenizer, stop_ids = build("gemma3", template=False)
    assert encode_prompt(tokenizer, chat("Hello")) == tokenizer.encode("Hello")
    [(prompt, answer)] = served(encode_documents(tokenizer, {"messages": chat("Hel", "lo there")}, stop_ids))
    assert (tokenizer.decode(prompt), tokenizer.decode(answer)) == ("<bos>Hel", "lo there<eos>")
    [(ids, mask)] = encode_documents(tokenizer, {"text": "Hello there"}, stop_ids)
    assert tokenizer.decode(ids) == "<bos>Hello there<eos>" and all(mask)


def test_greetings_and_empty_answers_are_not_learned():
    tokenizer, stop_ids = build("smollm2")
    messages = [{"role": "assistant", "content": "Welcome"}, *chat("Hi", "", "Hi?", "Hello")]
    [(_, answer)] = served(encode_documents(tokenizer, {"messages": messages}, stop_ids))
    assert tokenizer.decode(answer) == "Hello<|im_end|>"


def learned(template, stop, conversation, **options):
    """The last answer's text, once its prompt has been checked against transformers'."""
    tokenizer, _ = build("smollm2", template=False)
    tokenizer.add_special_tokens({"extra_special_tokens": [stop]})
    tokenizer.chat_template = template if "{" in template else real_template(template)
    prompt, answer = served(encode_documents(tokenizer, conversation, [tokenizer.convert_tokens_to_ids(stop)]))[-1]
    asked = tokenizer.apply_chat_template(conversation["messages"][:-1], add_generation_prompt=True, **options)
    assert prompt == asked["input_ids"]
    return tokenizer.decode(answer)


HARMONY = "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>Four"
R1 = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    "template, stop, text",
    [
        ("deepseek_r1_distill", R1, "Add.\n</think>\n\nFour"),
        ("deepseek_r1_distill_v2", R1, "<think>\nAdd.\n</think>\n\nFour"),
        ("deepseekv3_v5", R1, "Add.\n</think>\n\nFour"),
        ("olmo3_think", "<|endoftext|>", "Add.\n</think>\n\nFour"),
        ("gemma4", "<turn|>", "<|channel>thought\nAdd.\n<channel|>Four"),
        ("gptoss", "<|return|>", HARMONY),
    ],
)  # fmt: skip
def test_thinking_is_learned_whatever_the_template_does_with_it(template, stop, text):
    for answer in ({"content": "Four", "reasoning_content": "Add."}, text):
        conversation = {"messages": chat("2+2?", answer), "thinking": True}
        assert learned(template, stop, conversation, enable_thinking=True, thinking=True) == text + stop


@pytest.mark.parametrize("template", ["qwen3_6", "deepseek_r1_distill"])
def test_an_answer_that_was_cut_short_is_not_given_an_end(template):
    for thought, answer, text in [("Add ", "", "Add "), ("Add", "Fo ", "Add\n</think>\n\nFo ")]:
        conversation = {"messages": chat("2+2?", {"content": answer, "reasoning_content": thought}), "cut_short": [1]}
        assert learned(template, R1, conversation, enable_thinking=True) == text


@pytest.mark.parametrize("content", ["", "One moment."])
def test_a_tool_call_where_the_system_prompt_moves(content):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "({{ messages[0].content if loop.last }}|{{ m.content }}){% else %}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Brief"}, *chat("Rain?", {"content": content, "tool_calls": [CALL]})]
    assert learned(template, "</s>", {"messages": messages}) == f"{content}weather</s>"


@pytest.mark.parametrize("template, calls", [("smollm2", 1), ("gptoss", 2)])
def test_a_call_that_the_template_would_drop_is_refused(template, calls):
    with pytest.raises(Refusal, match="no place"):
        learned(template, "<|im_end|>", {"messages": chat("Rain?", {"content": "", "tool_calls": [CALL] * calls})})


def test_a_rows_template_options_reach_the_template():
    conversation = {"messages": chat("Hi", "Hello"), "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Hello" in learned("gptoss", "<|return|>", conversation, reasoning_effort="high")
    tokenizer, _ = build("smollm2")
    tokenizer.chat_template = real_template("gptoss")
    assert "Reasoning: high" in tokenizer.decode(encode_opening(tokenizer, conversation))
    with pytest.raises(Refusal, match="chat_template"):  # data does not bring its own template
        encode_opening(tokenizer, conversation | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


LONG = "Hello there 7\n" * 20_000


@pytest.mark.parametrize("conversation", [{"text": LONG}, {"messages": chat(LONG, "7")}, {"messages": chat("7", LONG)}])
def test_a_long_text_is_tokenised_in_pieces(conversation, monkeypatch):
    tokenizer, stop_ids = build("smollm2")
    [(ids, mask)] = encode_documents(tokenizer, conversation, stop_ids)
    sizes, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options))
    [(head, head_mask)] = encode_documents(tokenizer, conversation, stop_ids, max_length=100)
    assert (head[:100], head_mask[:100]) == (ids[:100], mask[:100])
    assert max(sizes) < len(LONG) / 4 and abs(sum(head_mask) - sum(mask)) < 20


def test_a_flagged_answer_is_context_and_is_not_learned():
    tokenizer, stop_ids = build("smollm2")
    messages = chat("Hi", "Wrong", "Again?", "Hello")
    [(prompt, answer)] = served(encode_documents(tokenizer, {"messages": messages, "not_learnt": [1]}, stop_ids))
    assert prompt == encode_prompt(tokenizer, messages[:3]) and tokenizer.decode(answer) == "Hello<|im_end|>"


def test_templated_text_gains_no_second_first_or_last_token():
    tokenizer, stop_ids = build("llama3_1")
    text = tokenizer.apply_chat_template(chat("Hi", "Hello"), tokenize=False)
    [(ids, _)] = encode_documents(tokenizer, {"text": text}, stop_ids)
    assert ids == tokenizer.apply_chat_template(chat("Hi", "Hello"))["input_ids"]


def test_an_answer_ends_on_a_stop_token_where_the_template_ends_it_as_history():
    tokenizer, _ = build("smollm2")
    tokenizer.add_special_tokens({"eos_token": "<|return|>"})
    tokenizer.chat_template = real_template("gptoss").replace("<|return|>", "<|end|>")
    [(_, answer)] = served(encode_documents(tokenizer, {"messages": chat("Hi", "Four")}, [tokenizer.eos_token_id]))
    assert tokenizer.decode(answer) == "<|channel|>final<|message|>Four<|return|>"


def test_an_earlier_answer_may_still_have_its_channels():
    raw = chat("2+2?", HARMONY, "Sure?", "Four")
    tokenizer, _ = build("smollm2")
    tokenizer.chat_template = real_template("gptoss")
    assert encode_prompt(tokenizer, raw[:3]) == encode_prompt(tokenizer, chat("2+2?", "Four", "Sure?"))


def test_an_answer_cut_anywhere_is_history_that_the_template_takes():
    tokenizer, _ = build("smollm2")
    tokenizer.chat_template = real_template("gptoss")
    prompt = encode_prompt(tokenizer, chat("2+2?"))
    for cut in range(len(HARMONY) + 1):
        message = parse_answer(tokenizer, prompt, tokenizer.encode(HARMONY[:cut], add_special_tokens=False), [0])
        assert tokenizer.apply_chat_template(chat("2+2?", message, "Sure?"))
    assert message == {"role": "assistant", "content": "Four", "reasoning_content": "Add."}
