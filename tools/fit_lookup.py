"""Fit the constants in extensions/lookup.py by maximum likelihood, and show how well they are calibrated.

python -m tools.fit_lookup --drafter=out --tokens=out/tokens

It uses the documents that the drafter's run held out, so never a prompt that is reported on.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import configurator
from configurator import Settings
from data.pack import Corpus, Row
from evaluation.scores import loops, table
from extensions.lookup import ALONE, ORDERS, WITH_DRAFTER, Lookup
from extensions.methods import Conditioned
from extensions.runner import DraftRunner
from model import Drafter, load_models

drafter = "out"  # a folder or a hub name
tokens = "out/tokens"  # the corpus that train.py wrote
documents = 100  # at most

Case = tuple[Tensor, int]  # for each token with evidence, its q and its shares; which is the true one, or -1


def cases(drafter: Drafter, row: Row) -> dict[str, list[Case]]:
    """Walk a document as if each round accepted two slots, and note what lookup and the drafter say at each."""
    ids = row.input_ids[0].tolist()
    start = row.loss_mask[0].tolist().index(True)
    found: dict[str, list[Case]] = defaultdict(list)
    if loops(ids[start:]):
        return found
    tapped = drafter.target.hidden_states(row.input_ids, drafter.config.target_layer_ids)[0][0]
    lookup = Lookup(ids[: start + 1])
    method = Conditioned(drafter.target, DraftRunner(drafter.target, drafter), budget=16)
    method.prepare()
    method.start(ids[: start + 1], tapped[:start])
    for anchor in range(start, len(ids) - 3, 3):
        method.propose(ids[anchor], max_depth=3)
        ahead = ids[anchor + 1 : anchor + 4]
        for depth, true_token in enumerate(ahead):
            path = tuple(ahead[:depth])
            evidence = shares_by_order(lookup, path)
            if evidence:
                found["WITH_DRAFTER"].append(case(evidence, method.drafted(path), true_token))
                found["ALONE"].append(case(evidence, [], true_token))
        method.accept(ahead, tapped[anchor : anchor + 3])
        lookup.extend(ahead)
    return found


def shares_by_order(lookup: Lookup, path: tuple[int, ...]) -> dict[int, list[float]]:
    """A boost is linear in the weights, so a weight of 1 on one order shows that order's shares."""
    by_order = [lookup.boosts(path, weights) for weights in torch.eye(len(ORDERS)).tolist()]
    return {token: [shares[token] for shares in by_order] for token in by_order[0]}


def case(evidence: dict[int, list[float]], drafted: Iterable[tuple[int, float]], true_token: int) -> Case:
    q = {token: math.exp(log_q) for token, log_q in drafted}
    features = torch.tensor([[q.get(token, 0.0), *shares] for token, shares in evidence.items()])
    return features, list(evidence).index(true_token) if true_token in evidence else -1


def fit(seen: list[Case], start: tuple[float, ...]) -> tuple[list[float], list[dict]]:
    """Lookup.rank for all cases at once, and L-BFGS on its constants."""
    features = pad_sequence([each for each, _ in seen], batch_first=True).double()  # [cases, tokens, 1 + orders]
    true_index = torch.tensor([index for _, index in seen])
    q = features[..., 0]
    shares = features[..., 1:]
    is_real = shares.sum(-1) > 0  # and not padding
    is_right = torch.arange(q.shape[1]) == true_index[:, None]
    constants = torch.tensor(start, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([constants], max_iter=200, line_search_fn="strong_wolfe")

    def probabilities() -> Tensor:
        log_floor, power, weights = constants.tensor_split([1, 2])
        odds = (q + log_floor.exp()) ** power * (shares @ weights).exp() * is_real
        return odds / (1 + (odds - q).sum(1, keepdim=True))

    def loss() -> Tensor:
        optimizer.zero_grad()
        p = probabilities()
        likelihood = torch.where(true_index < 0, 1 - p.sum(1), (p * is_right).sum(1))
        value = -likelihood.clamp(min=1e-9).log().mean()
        value.backward()
        return value

    optimizer.step(loss)
    said = probabilities().detach()[is_real]
    came_true = is_right[is_real].double()
    calibration = []
    for low in (0.0, 0.2, 0.4, 0.6, 0.8):
        in_bin = (low <= said) & (said < low + 0.2)
        means = dict(said=float(said[in_bin].mean()), true=float(came_true[in_bin].mean()))
        calibration.append({"tokens": int(in_bin.sum())} | means)
    return [round(value, 2) for value in constants.tolist()], calibration


def main(settings: Settings) -> None:
    rows = Corpus(tokens).held_out(documents)
    _, [drafter] = load_models([settings.drafter], None)
    found = [cases(drafter, row) for row in rows]
    for name, start in (("WITH_DRAFTER", WITH_DRAFTER), ("ALONE", ALONE)):
        constants, calibration = fit([each for document in found for each in document[name]], start)
        print(f"{name} = {tuple(constants)}\n\n{table(calibration)}")


if __name__ == "__main__":
    configurator.run(main, globals())
