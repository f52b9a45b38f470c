"""The checkpoint's logit rules and the caller's, against transformers' `generate`."""

import json
import re

import pytest
import torch
import transformers
from tiny import greedy, overfit, random_drafter, random_ids, save_target, text

from ddtree import generate
from evaluation.replay import write_answers
from target import Target, stream_text
from target.sampling import Sampler, gumbel

PROMPT = random_ids(11)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    target = Target.from_pretrained(save_target(tmp_path_factory.mktemp("target")), "cpu")
    answer = greedy(target, PROMPT, 40)
    assert len(answer) == 40
    return target, overfit(random_drafter(target), PROMPT, answer, steps=60), answer


def theirs(target, prompt, limit, **options):
    ids = torch.tensor([prompt])
    output = target.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **options)
    return output[0, len(prompt) :].tolist()


RULES = {
    "repetition_penalty": lambda answer: 1.5,
    "no_repeat_ngram_size": lambda answer: 1,
    "suppress_tokens": lambda answer: [answer[7]],
    "begin_suppress_tokens": lambda answer: answer[:1],
    "bad_words_ids": lambda answer: [answer[6:8]],
    "sequence_bias": lambda answer: [[answer[2:4], -50.0]],
    "forced_eos_token_id": lambda answer: 2,
    "exponential_decay_length_penalty": lambda answer: (9, 3.0),
}


@pytest.mark.parametrize("name", RULES)
def test_a_checkpoints_rule_holds_in_decoding_and_in_writing(trained, name, monkeypatch):
    target, drafter, answer = trained
    monkeypatch.setattr(target.model.generation_config, name, RULES[name](answer))
    expected = greedy(target, PROMPT, 40)
    assert text(generate(target, drafter, PROMPT, 40, tree_budget=8)) == expected != answer
    assert write_answers(target, [PROMPT, PROMPT[1:]], 40) == [expected, greedy(target, PROMPT[1:], 40)]


def test_our_arguments_beat_a_checkpoints_sampling_defaults(trained, monkeypatch):
    target, drafter, answer = trained
    sampled = text(generate(target, None, PROMPT, 20, 1.0, seed=1))
    for name, value in dict(do_sample=True, temperature=0.1, top_k=2, top_p=0.5).items():
        monkeypatch.setattr(target.model.generation_config, name, value)
    assert text(generate(target, drafter, torch.tensor([PROMPT]), 40, top_k=None)) == answer
    assert text(generate(target, drafter, torch.tensor(PROMPT), 20, 1.0, top_k=0, top_p=1, seed=1)) == sampled


@pytest.mark.parametrize("rules", [dict(top_k=3), dict(top_k=0, top_p=0.2), dict(top_k=4, top_p=0.7)])
def test_a_sample_keeps_to_the_checkpoints_cutoffs_as_in_transformers(trained, rules, monkeypatch):
    target = trained[0]
    for name, value in rules.items():
        monkeypatch.setattr(target.model.generation_config, name, value)
    options = dict(do_sample=True, temperature=1.5, output_scores=True, return_dict_in_generate=True)
    [scores] = target.model.generate(torch.tensor([PROMPT]), max_new_tokens=1, **options).scores
    allowed = set(scores[0].isfinite().nonzero()[:, 0].tolist())
    logits = target.model(torch.tensor([PROMPT])).logits[:, -1]
    assert {Sampler(target, PROMPT, 1, 1.5, seed).pick(logits[0]) for seed in range(400)} == allowed
    assert {text(generate(target, None, PROMPT, 1, 1.5, seed=seed))[0] for seed in range(8)} <= allowed
    assert {token for [token] in write_answers(target, [PROMPT] * 8, 1, 1.5)} <= allowed


def test_min_p_leaves_the_tokens_that_transformers_leaves(trained):
    target = trained[0]
    logits = target.model(torch.tensor([PROMPT])).logits[:, -1]
    allowed = transformers.MinPLogitsWarper(0.4)(None, logits / 1.5)[0].isfinite().nonzero()[:, 0].tolist()
    drawn = {Sampler(target, PROMPT, 1, 1.5, seed, min_p=0.4).pick(logits[0]) for seed in range(400)}
    assert drawn == set(allowed) and len(allowed) > 1


def test_a_uniform_of_zero_does_not_rule_out_the_only_token_left(trained, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.zeros(shape))
    assert gumbel(0, 0, 3, torch.device("cpu")).isfinite().all()
    assert Sampler(trained[0], PROMPT, 1, 0.7, top_k=1).pick(torch.tensor([0.0, 1.0, 0.5])) == 1


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_a_processor_sees_each_accepted_token_once_and_in_order(trained, temperature, monkeypatch):
    target, drafter, answer = trained
    monkeypatch.setattr(target, "stop_ids", [answer[13]])
    seen = []

    def processor(ids, scores):
        seen.append(ids.tolist())
        return scores

    rounds = list(generate(target, drafter, PROMPT, 30, temperature, 8, seed=0, logits_processor=[processor]))
    assert seen == [[PROMPT + text(rounds)[:n]] for n in range(len(text(rounds)))] and len(rounds) < len(seen)
    assert text(rounds) == text(generate(target, None, PROMPT, 30, temperature, seed=0))


def test_a_grammar_library_plugs_in(trained):
    xgrammar = pytest.importorskip("xgrammar")
    from xgrammar.contrib.hf import LogitsProcessor

    target, drafter, _ = trained
    words = xgrammar.TokenizerInfo.from_huggingface(target.tokenizer, vocab_size=target.config.vocab_size)
    schema = {"type": "object", "properties": {"sky": {"enum": ["blue", "grey"]}}, "required": ["sky"]}
    grammar = xgrammar.GrammarCompiler(words).compile_json_schema(json.dumps(schema), any_whitespace=False)
    prompt = target.tokenizer.encode('Like {"sky": "blue"}:')
    rounds = list(generate(target, drafter, prompt, 40, tree_budget=16, logits_processor=LogitsProcessor(grammar)))
    assert text(rounds) == theirs(target, prompt, 40, logits_processor=[LogitsProcessor(grammar)])
    assert json.loads("".join(stream_text(target, rounds)))["sky"] in ("blue", "grey")


def test_a_stop_string_ends_the_text_where_it_does_in_transformers(trained):
    target, drafter, answer = trained
    pairs = [target.tokenizer.decode(answer[i : i + 2]) for i in range(38)]
    stops = [pair for pair in pairs if re.fullmatch("[!-~]{2}", pair)]
    assert stops
    for stop in stops:
        expected = theirs(target, PROMPT, 40, stop_strings=[stop], tokenizer=target.tokenizer)
        assert text(generate(target, drafter, PROMPT, 40, tree_budget=8, stop_strings=stop)) == expected != answer


def test_rounds_become_whole_characters_and_no_byte_is_lost(trained):
    target = trained[0]
    ids = target.tokenizer.encode("a€語")
    assert [piece for piece in stream_text(target, [[token] for token in [*ids, 2]]) if piece] == ["a", "€", "語"]
    for seed in range(20):
        ids = random_ids(30, seed)
        assert "".join(stream_text(target, [ids[:7], ids[7:]])) == target.tokenizer.decode(ids)
