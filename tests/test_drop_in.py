"""`speed_up`, against the `generate` of a model that it has never touched."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny import VOCAB, byte_tokenizer, greedy, overfit, random_drafter, random_ids, save_target
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from common.messages import Refusal
from extensions.drop_in import speed_up
from target import Target

IDS = torch.tensor([random_ids(11)])
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A target, and a drafter that knows its answer to IDS."""
    root = tmp_path_factory.mktemp("pair")
    target = Target.from_pretrained(save_target(root / "target", max_position_embeddings=96), "cpu")
    prompt = IDS[0].tolist()
    overfit(random_drafter(target), prompt, greedy(target, prompt, 24), steps=60).save_pretrained(root / "drafter")
    return root / "target", root / "drafter"


def new_pair(folders):
    own, fast = (AutoModelForCausalLM.from_pretrained(folders[0]) for _ in range(2))
    return own, speed_up(fast, folders[1], tree_budget=8)


@pytest.fixture(scope="module")
def pair(folders):
    return new_pair(folders)


@pytest.fixture
def passes(monkeypatch):
    """Grows with each pass over a tree."""
    seen, verify = [], Target.verify
    monkeypatch.setattr(Target, "verify", lambda *arguments: seen.append(1) or verify(*arguments))
    return seen


def answer(model, ids=IDS, **options):
    return model.generate(ids, **{"max_new_tokens": 24} | options).tolist()


class Recorder:
    """A streamer, a logits processor and a stopping criterion, which note all that they are shown."""

    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(("put", ids.tolist()))

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist(), scores.shape, scores.dtype))
        scores[:, len(self.calls) % VOCAB] += 1
        return scores

    def stop(self, ids, scores, **_):
        self.calls.append(("stop", ids.tolist(), scores))
        return torch.tensor([ids.shape[1] == 25])


BY_TREE = {
    "positional": lambda model, _: model.generate(IDS, GenerationConfig(max_new_tokens=9)),
    "inputs": lambda model, _: model.generate(inputs=IDS),
    "input_ids": lambda model, _: model.generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), max_length=30),
    "no prompt": lambda model, _: model.generate(max_new_tokens=5),
    "int32": lambda model, _: model.generate(IDS.int()),
    "eos": lambda model, text: model.generate(IDS, eos_token_id=[text[6]]),
    "no eos": lambda model, _: model.generate(IDS, eos_token_id=None, sequence_bias={(2,): 99.0}),
    "min_new_tokens": lambda model, text: model.generate(IDS, eos_token_id=text[2], min_new_tokens=8),
    "forced eos": lambda model, _: model.generate(IDS, forced_eos_token_id=2),
    "penalties": lambda model, _: model.generate(IDS, repetition_penalty=1.7, no_repeat_ngram_size=1),
    "bad words": lambda model, text: model.generate(IDS, bad_words_ids=[text[3:5]], suppress_tokens=text[:1]),
    "allowed": lambda model, _: model.generate(IDS, prefix_allowed_tokens_fn=lambda _, ids: [len(ids), 70, 80]),
    "guidance": lambda model, _: model.generate(IDS, guidance_scale=2.0),
    "one to sample": lambda model, _: model.generate(IDS, do_sample=True, top_k=1),
    "no cache": lambda model, _: model.generate(IDS, use_cache=False),
    "past the context": lambda model, _: model.generate(IDS.repeat(1, 8), max_new_tokens=14, min_new_tokens=14),
}


@pytest.mark.parametrize("call", BY_TREE)
def test_a_tree_writes_what_generate_does(pair, passes, call):
    text = answer(pair[0])[0][11:]
    expected, actual = (BY_TREE[call](model, text) for model in pair)
    torch.testing.assert_close(actual, expected)
    assert passes and not actual.is_inference()


def test_it_takes_few_passes(pair, passes):
    assert answer(pair[1]) == answer(pair[0])
    assert 0 < len(passes) <= 8


def test_stop_strings(pair, passes):
    whole = answer(pair[0])[0]
    stop = next(piece for piece in TOKENIZER.batch_decode([[token] for token in whole[14:]]) if piece.isascii())
    own, fast = (answer(model, stop_strings=[stop], tokenizer=TOKENIZER) for model in pair)
    assert fast == own != [whole] and passes
    with pytest.raises(ValueError, match="tokenizer"):
        answer(pair[1], stop_strings=[stop])


def test_callbacks_see_the_same_calls_in_the_same_order(pair, passes):
    recorders = Recorder(), Recorder()
    for model, each in zip(pair, recorders, strict=True):
        answer(model, streamer=each, logits_processor=[each.process], stopping_criteria=[each.stop])
    assert recorders[1].calls == recorders[0].calls and passes


def test_a_returned_cache_can_be_continued(pair, passes):
    own, fast = (model.generate(IDS, max_new_tokens=9, return_dict_in_generate=True) for model in pair)
    assert type(fast) is type(own) and fast.keys() == own.keys() and passes
    assert answer(pair[1], fast.sequences, past_key_values=fast[1]) == answer(pair[0], own.sequences)
    assert fast[1].get_seq_length() > own[1].get_seq_length() == 19


def test_samples_repeat_and_follow_generates_distribution(pair):
    own, fast = pair
    options = dict(do_sample=True, temperature=5.0, eos_token_id=None)  # and transformers' top_k of 50

    def sample(seed, length):
        torch.manual_seed(seed)
        return answer(fast, max_new_tokens=length, **options)[0][11:]

    assert sample(0, 12) == sample(0, 12) != sample(1, 12)
    scores = own.generate(IDS, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **options).scores
    assert all(scores[0][0, sample(seed, 1)].isfinite() for seed in range(20))

    # With constant scores, the tokens of one text are independent draws.
    odds = torch.zeros(1, VOCAB).index_copy(1, torch.tensor([5, 6, 7]), torch.tensor([[0.6, 0.3, 0.1]]))
    options = dict(do_sample=True, temperature=0.5, logits_processor=[lambda ids, scores: odds.log()])
    drawn = torch.tensor([sample(seed, 80) for seed in range(8)])
    shares = drawn.flatten().bincount(minlength=VOCAB) / drawn.numel()
    torch.testing.assert_close(shares, odds[0] ** 2 / (odds**2).sum(), atol=0.05, rtol=0)


def test_a_pipeline_with_a_chat(pair, passes):
    chat = [{"role": "user", "content": "Hello"}]
    pipes = [transformers.pipeline("text-generation", model, tokenizer=TOKENIZER, device="cpu") for model in pair]
    own, fast = (pipe(chat, max_new_tokens=12, do_sample=False) for pipe in pipes)
    assert fast == own and passes


DETAILS = dict(return_dict_in_generate=True)
BY_THE_MODEL = {
    "batch": lambda model: model.generate(torch.cat([IDS, IDS.flip(1)])),
    "padding": lambda model: model.generate(IDS, attention_mask=(torch.arange(11) > 2)[None].long()),
    "positions": lambda model: model.generate(IDS, position_ids=2 * torch.arange(11)[None]),
    "beams": lambda model: model.generate(IDS, num_beams=2),
    "several": lambda model: model.generate(IDS, do_sample=True, num_return_sequences=2),
    "scores": lambda model: model.generate(IDS, output_scores=True, **DETAILS).scores,
    "logits": lambda model: model.generate(IDS, output_logits=True, **DETAILS).logits,
    "hidden states": lambda model: model.generate(IDS, output_hidden_states=True, **DETAILS).hidden_states,
    "embeddings": lambda model: model.generate(inputs_embeds=model.get_input_embeddings()(IDS)),
    "a cache": lambda model: model.generate(IDS, past_key_values=DynamicCache()),
    "a static cache": lambda model: model.generate(IDS, cache_implementation="static"),
    "an assistant": lambda model: model.generate(IDS, assistant_model=copy.deepcopy(model)),
    "prompt lookup": lambda model: model.generate(IDS, prompt_lookup_num_tokens=3),
    "a custom loop": lambda model: model.generate(IDS, custom_generate=lambda model, ids, **_: ids + 1),
    "a long prompt": lambda model: model.generate(IDS.repeat(1, 9), max_new_tokens=4),
    "autocast": lambda model: torch.autocast("cpu")(model.generate)(IDS, max_new_tokens=4),
}


@pytest.mark.parametrize("call", BY_THE_MODEL)
def test_the_rest_goes_to_the_model(pair, passes, call):
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(BY_THE_MODEL[call](model))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert not passes


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_5"])
def test_other_families_and_images(family, tmp_path, passes):
    eyes = dict(image_token_id=3, vision_start_token_id=1) if family == "qwen3_5" else {}
    save_target(tmp_path / "target", family, **eyes)
    auto = AutoModelForCausalLM if family == "gpt2" else transformers.AutoModelForImageTextToText
    own, fast = (auto.from_pretrained(tmp_path / "target") for _ in range(2))
    random_drafter(Target(own)).save_pretrained(tmp_path / "drafter")
    speed_up(fast, tmp_path / "drafter", tree_budget=4)
    if eyes:
        ids = torch.tensor([[1, 3, 9, 10]])
        pixels = torch.randn(4, 3 * 2 * 16 * 16)
        image = dict(pixel_values=pixels, image_grid_thw=torch.tensor([[1, 2, 2]]), mm_token_type_ids=(ids == 3).long())
        assert answer(fast, ids, **image) == answer(own, ids, **image) and not passes
    assert answer(fast) == answer(own) and passes


def test_threads_wait_their_turn_and_a_processor_may_generate(pair):
    own, fast = pair
    prompts = [torch.tensor([random_ids(9, seed)]) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda ids: answer(fast, ids), prompts)) == [answer(own, ids) for ids in prompts]

    def generating(ids, scores):
        assert answer(fast, prompts[0], max_new_tokens=2) == answer(own, prompts[0], max_new_tokens=2)
        return scores

    assert answer(fast, logits_processor=[generating], max_new_tokens=6) == answer(own, max_new_tokens=6)


def test_an_error_in_the_middle_of_a_round_leaves_no_trace(pair):
    with pytest.raises(ZeroDivisionError):
        answer(pair[1], logits_processor=[lambda ids, scores: scores + 0 / (ids.shape[1] - 14)])
    assert answer(pair[1]) == answer(pair[0])


def test_the_model_is_left_as_it_was(folders, passes, tmp_path):
    def facts(model):
        modules = [(type(each), each.training, len(each._forward_hooks)) for each in model.modules()]
        grads = {name: each.requires_grad for name, each in model.named_parameters()}
        return modules, grads, model.config.to_dict(), model.config._attn_implementation, repr(model.generation_config)

    model = AutoModelForCausalLM.from_pretrained(folders[0], attention_dropout=0.5).train()
    model.model.norm.eval().requires_grad_(False)
    own, rng = copy.deepcopy(model), torch.get_rng_state()
    assert speed_up(model, folders[1]) is model
    assert facts(model) == facts(own) and torch.equal(rng, torch.get_rng_state())
    with torch.random.fork_rng():
        with_dropout = answer(own)
    assert answer(model) == with_dropout and not passes
    assert answer(model.eval()) == answer(own.eval()) and passes
    assert facts(model) == facts(own)

    model(IDS, labels=IDS).loss.backward()
    assert model.lm_head.weight.grad.any()
    for name, each in dict(own=own, fast=model).items():
        each.save_pretrained(tmp_path / name)
    assert all(file.read_bytes() == (tmp_path / "fast" / file.name).read_bytes() for file in tmp_path.glob("own/*"))


EDITS = {
    "a weight": lambda model: model.lm_head.weight.data.mul_(-1),
    "a dtype": lambda model: model.to(torch.float64),
    "the generation config": lambda model: setattr(model.generation_config, "repetition_penalty", 3.0),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *call: -call[2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_followed(folders, passes, edit):
    own, fast = new_pair(folders)
    answer(fast)
    passes.clear()
    for model in (own, fast):
        EDITS[edit](model)
    assert answer(fast) == answer(own) and passes


def test_an_edit_that_no_tree_can_follow_is_said_once(folders, passes, capsys):
    own, fast = new_pair(folders)
    for model in (own, fast):
        model.model.layers[1].mlp.register_forward_hook(lambda *call: call[2].cumsum(1))
    assert answer(fast) == answer(fast) == answer(own) and not passes
    assert capsys.readouterr().err.count("transformers' own generate") == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_decodes_with_its_own_weights(folders, passes, duplicate):
    own, fast = new_pair(folders)
    before, twin = answer(own), duplicate(fast)
    for model in (own, twin):
        EDITS["a weight"](model)
    assert answer(twin) == answer(own) != before and passes
    assert answer(fast) == before


def test_twice_then_undone_then_freed(folders, passes):
    own, fast = new_pair(folders)
    first = weakref.ref(fast.generate.drafter)
    speed_up(fast, folders[1])
    with pytest.raises(Refusal):
        speed_up(fast, folders[0])
    assert answer(fast) == answer(own) and passes
    passes.clear()
    undone = copy.deepcopy(fast)
    del undone.generate
    assert answer(undone) == answer(own) and not passes
    weight = weakref.ref(fast.lm_head.weight)
    del fast
    gc.collect()
    assert first() is None and weight() is None


@pytest.mark.parametrize("is_first", [True, False])
def test_peft(folders, passes, is_first):
    peft = pytest.importorskip("peft")

    def adapted(config, is_fast):
        model = AutoModelForCausalLM.from_pretrained(folders[0])
        if is_fast and is_first:
            speed_up(model, folders[1], 4)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config).eval()
        return speed_up(model, folders[1], 4) if is_fast and not is_first else model

    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    own, fast = (adapted(prompt, is_fast).generate(input_ids=IDS, max_new_tokens=6) for is_fast in (False, True))
    assert fast.tolist() == own.tolist() and not passes
    own, fast = (adapted(peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), f) for f in (False, True))
    assert answer(fast) == answer(own) and passes
    with own.disable_adapter(), fast.disable_adapter():
        without = answer(own)
        assert answer(fast) == without
    assert answer(fast, adapter_names=["__base__"]) == without != answer(fast)


def test_bad_arguments_change_nothing(folders):
    model = AutoModelForCausalLM.from_pretrained(folders[0])
    for arguments, cause in [
        ((model.model, folders[1]), "no transformers model that generates"),
        ((model, None), "folder or hub name"),
        ((model, folders[1], -1), "tree_budget"),
        ((model, folders[0]), "drafter"),
    ]:
        with pytest.raises(Refusal, match=cause):
            speed_up(*arguments)
        assert "generate" not in vars(model)
    model.generate = lambda: None
    with pytest.raises(Refusal, match="has been replaced"):
        speed_up(model, folders[1])


@pytest.mark.parametrize("choices", [{}, dict(selector_rank=4, shortlist=64)])
def test_a_target_freezes_nothing_and_takes_no_gradient(folders, choices):
    model = AutoModelForCausalLM.from_pretrained(folders[0])
    overfit(random_drafter(Target(model), **choices), random_ids(5), random_ids(9), steps=1)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
