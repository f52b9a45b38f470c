import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from scripts import downloaded
from tiny import CONFIGS, VOCAB, greedy, overfit, random_drafter, random_ids, save_target, text

import ddtree
from ddtree import METHODS, best_first, build_tree, generate
from evaluation.replay import Recording
from target import Target

PROMPT = random_ids(11)


def load(folder, family="llama", **overrides):
    return Target.from_pretrained(save_target(folder, family, **overrides), "cpu")


def endless(target):
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    return target


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    target = endless(load(tmp_path_factory.mktemp("target")))
    answer = greedy(target, PROMPT, 41)
    return target, overfit(random_drafter(target, selector_rank=4), PROMPT, answer), answer


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_holds_the_likeliest_prefixes(seed):
    logits = 2 * torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    prefixes = [path for depth in (1, 2, 3) for path in itertools.product(range(4), repeat=depth)]
    prefixes.sort(key=lambda path: -logits.log_softmax(-1)[range(len(path)), path].sum())
    for budget in (0, 1, 5, 30, 100):
        tree, paths = build_tree(logits, budget), [()]
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            paths.append((*paths[parent], token))
        assert paths[1:] == prefixes[:budget] and tree.depths == [len(path) for path in paths[1:]]
        assert tree.ancestors().tolist() == [[below[: len(above)] == above for above in paths] for below in paths]


def test_the_heap_is_optimal_when_children_depend_on_their_path():
    def children(path):
        log_q = torch.tensor([random.Random(str((path, token))).gauss(0, 2) for token in range(3)]).log_softmax(-1)
        return sorted(enumerate(log_q.tolist()), key=lambda child: -child[1]) if len(path) < 4 else []

    def every(path=(), score=0.0):
        for token, log_q in children(path):
            yield torch.e ** (score + log_q)
            yield from every((*path, token), score + log_q)

    assert [node.probability for node in best_first(children)] == pytest.approx(sorted(every(), reverse=True))


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_text_equals_generate_along_deep_winding_paths(family, tmp_path, monkeypatch):
    target = endless(load(tmp_path, family))
    answer, rng = greedy(target, PROMPT, 80), random.Random(0)

    drafter = random_drafter(target)

    def guess(_):  # the true token hides among others, at any rank
        logits = torch.full((4, VOCAB), -30.0)
        for slot, token in enumerate(answer[len(drafter.cache) + 1 - len(PROMPT) :][:4]):
            logits[slot, rng.sample([token, (token + 1) % VOCAB], 2)] = torch.tensor([-0.6, -0.9])
        return logits

    monkeypatch.setattr(drafter, "logits", lambda hidden, head=None: guess(hidden)[: len(hidden)])
    rounds = list(generate(target, drafter, PROMPT, 80, tree_budget=20, method="ddtree"))
    assert text(rounds) == answer and max(map(len, rounds)) == 5 and len(rounds) < 25


@pytest.mark.parametrize("budget", [5, "auto"])
def test_the_published_method_verifies_what_build_tree_returns(trained, budget, monkeypatch):
    target, drafter, answer = trained
    monkeypatch.setattr(ddtree, "build_tree", lambda logits, budget: build_tree(logits[:1], budget))
    rounds = list(generate(target, drafter, PROMPT, 41, tree_budget=budget, method="ddtree"))
    assert text(rounds) == answer and max(map(len, rounds)) == 2


def test_an_overfitted_drafter_gains_whole_blocks(trained):
    target, drafter, answer = trained
    assert list(generate(target, drafter, PROMPT, 41, method="chain")) == [answer[:1]] + [
        answer[i : i + 5] for i in range(1, 41, 5)
    ]
    assert max(map(len, generate(target, drafter, PROMPT, 41, method="chain", block_size=3))) <= 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("budget", [0, 1, 12, "auto"])
def test_every_method_writes_one_text(trained, method, budget):
    target, drafter, answer = trained
    assert text(generate(target, drafter, PROMPT, 41, tree_budget=budget, method=method)) == answer
    options = dict(temperature=0.3, top_k=20, top_p=0.9, seed=5)
    sampled = text(generate(target, None, PROMPT, 30, **options))
    assert text(generate(target, drafter, PROMPT, 30, tree_budget=budget, method=method, **options)) == sampled
    assert sampled != text(generate(target, None, PROMPT, 30, **options | dict(seed=6)))


@pytest.mark.parametrize("method, temperature", [*((method, 0.0) for method in METHODS), ("all", 0.5)])
def test_a_replay_gives_the_rounds_of_real_decoding(trained, method, temperature):
    target, drafter, _ = trained
    prompt = PROMPT[:-1] * 2
    rounds = list(generate(target, drafter, prompt, 60, temperature, 40, method=method, seed=3))
    replayed = Recording(drafter, prompt, text(rounds), 60).rounds(drafter, method, 40, temperature, seed=3)
    assert replayed == [len(each) for each in rounds]


def test_a_tree_that_knows_the_noise_foresees_a_text_that_is_all_noise(trained):
    target, drafter, _ = trained
    blind, knowing = (
        list(generate(target, drafter, PROMPT, 41, 1e4, 16, method=method, seed=1)) for method in ("ddtree", "all")
    )
    assert text(knowing) == text(blind) and len(knowing) < 25 and len(blind) > 35


def test_it_stops_inside_a_block(trained, monkeypatch):
    target, drafter, answer = trained
    for limit in range(9):
        assert text(generate(target, drafter, PROMPT, limit, tree_budget=16)) == answer[:limit]
    for stop in answer[:9]:
        monkeypatch.setattr(target, "stop_ids", [stop])
        assert text(generate(target, drafter, PROMPT, 41, tree_budget=16)) == answer[: answer.index(stop) + 1]


def test_it_stops_at_the_end_of_the_context(tmp_path):
    target = endless(load(tmp_path, "gpt2", max_position_embeddings=20))
    assert text(generate(target, random_drafter(target), PROMPT, 50)) == greedy(target, PROMPT, 9)


def test_caches_grow_with_a_long_text(tmp_path):
    target = endless(load(tmp_path, max_position_embeddings=2048))
    prompt = random_ids(1010)
    assert text(generate(target, random_drafter(target), prompt, 30, tree_budget=8)) == greedy(target, prompt, 30)


def test_the_mask_token_stays_in_the_text(trained):
    target, _, answer = trained
    assert text(generate(target, random_drafter(target, mask_token_id=answer[3]), PROMPT, 10)) == answer[:10]


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (3, 0.8)])
def test_sampled_text_has_the_targets_distribution(top_k, top_p, tmp_path):
    target = endless(load(tmp_path, vocab_size=4, num_hidden_layers=2, initializer_range=0.15))
    drafter, prompt, draws = random_drafter(target), [1, 3, 2], 1000
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(top_k or 4),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    texts = list(itertools.product(range(4), repeat=3))
    logits = target.model(torch.tensor([prompt + list(each) for each in texts])).logits[:, 2:5]
    probabilities = warpers(None, logits.flatten(0, 1)).softmax(-1).gather(1, torch.tensor(texts).view(-1, 1))
    expected = probabilities.view(-1, 3).prod(1) * draws

    samples = [
        list(generate(target, drafter, prompt, 3, 0.8, 2, top_k=top_k, top_p=top_p, seed=s)) for s in range(draws)
    ]
    counts = Counter(tuple(text(rounds)) for rounds in samples)
    seen, possible = torch.tensor([counts[each] for each in texts]), expected > 0
    chi_squared, cells = ((seen - expected) ** 2 / expected)[possible].sum(), possible.sum()
    assert seen[~possible].sum() == 0 and chi_squared < cells + 4 * (2 * cells) ** 0.5
    assert {len(rounds) for rounds in samples} == {2, 3}  # trees were both followed and left


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(prompt_ids=[]), "empty"),
        (dict(prompt_ids=[5] * 1024), "context"),
        (dict(prompt_ids=[VOCAB]), "vocabulary"),
        (dict(prompt_ids=torch.ones(2, 3, dtype=torch.long)), "one list"),
        (dict(temperature=-1), "temperature"),
        (dict(temperature=float("nan")), "temperature"),
        (dict(max_new_tokens=2.5), "max_new_tokens"),
        (dict(max_new_tokens=float("inf")), "max_new_tokens"),
        (dict(top_k=1.5), "top_k"),
        (dict(min_p=2), "min_p"),
        (dict(stop_strings=[""]), "stop_strings"),
        (dict(tree_budget=30_000), "tree_budget"),
        (dict(top_p=0), "top_p"),
        (dict(tree_budget="big"), "tree_budget"),
        (dict(block_size=6), "block_size"),
        (dict(method="beam"), "method"),
        (dict(method="chain", drafter=None), "needs a drafter"),
    ],
)
def test_bad_arguments_fail_at_the_call(trained, change, cause):
    with pytest.raises(ValueError, match=cause):
        generate(**dict(target=trained[0], drafter=trained[1], prompt_ids=PROMPT) | change)


def test_two_texts_at_once_fail_loudly(trained):
    first, second = (generate(trained[0], None, prompt) for prompt in (PROMPT, PROMPT[1:]))
    next(first), next(second)
    with pytest.raises(RuntimeError, match="one text at a time"):
        next(first)


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("inner", ["generate", "prefill"])
def test_a_processor_that_uses_the_same_target_gets_an_error_and_no_wrong_token(trained, at, inner):
    target, drafter, answer = trained

    def judge(ids, scores):
        if ids.shape[1] == len(PROMPT) + at:
            list(generate(target, None, PROMPT[::-1], 3)) if inner == "generate" else target.prefill(PROMPT[::-1])
        return scores

    written = []
    with pytest.raises(RuntimeError, match="one text at a time"):
        for tokens in generate(target, drafter, PROMPT, 12, tree_budget=4, logits_processor=judge):
            written += tokens
    assert written == answer[: len(written)] and text(generate(target, drafter, PROMPT, 12)) == answer[:12]


def test_each_of_two_threads_gets_its_own_text_or_an_error(trained):
    target, drafter, _ = trained
    prompts = [PROMPT, random_ids(33, seed=2)]
    truths = [greedy(target, prompt, 12) for prompt in prompts]

    def work(index):
        written = []
        try:
            for tokens in generate(target, drafter, prompts[index], 12, tree_budget=3):
                written += tokens
        except RuntimeError as error:
            return "one text at a time" in str(error) and written == truths[index][: len(written)]
        return written == truths[index]

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, [0, 1] * 20))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_weights(name):
    target = Target.from_pretrained(downloaded(name), "cpu")
    prompt = target.tokenizer.encode("One fish, two fish, red fish, blue fish. One fish, two")
    rounds = list(generate(target, random_drafter(target, intermediate_size=64), prompt, 24, tree_budget=12))
    assert text(rounds) == greedy(target, prompt, 24) and max(map(len, rounds)) > 2
