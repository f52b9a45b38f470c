"""Fit the constants in extensions/lookup.py by maximum likelihood, and show how well they are calibrated.

python -m tools.fit_lookup --drafter=out --tokens=out/tokens

It uses the documents that the drafter's run held out, so never a prompt that is reported on.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import configurator
from configurator import Settings
from data.pack import Corpus, Row
from ddtree import make_method, next_tree
from evaluation.scores import loops, table
from extensions.lookup import ALONE, WITH_DRAFTER, Lookup
from model import Drafter, load_models

drafter = "out"  # a folder or a hub name
tokens = "out/tokens"  # the corpus that train.py wrote
documents = 100  # at most

Case = tuple[Tensor, int]  # for each token with evidence, its q and its shares; which is the true one, or -1


def cases(drafter: Drafter, row: Row) -> dict[str, list[Case]]:
    """Walk a document as if each round accepted two slots, and note what lookup and the drafter say at each."""
    ids, start = row.input_ids[0].tolist(), int(row.loss_mask[0].int().argmax())
    found: dict[str, list[Case]] = defaultdict(list)
    if loops(ids[start:]):
        return found
    tapped = drafter.target.hidden_states(row.input_ids, drafter.config.target_layer_ids)[0][0]
    proposer, lookup = make_method(drafter.target, drafter, "conditioned", 16), Lookup(ids[: start + 1])
    proposer.prepare()
    proposer.start(ids[: start + 1], tapped[:start])
    for anchor in range(start, len(ids) - 3, 3):
        next_tree(proposer, ids[anchor], max_depth=3)
        children, ahead = proposer.drafted, ids[anchor + 1 : anchor + 4]
        for depth, true in enumerate(ahead):
            path = tuple(ahead[:depth])
            if evidence := lookup.evidence(lookup.longest_match(path)):
                for name, offered in (("WITH_DRAFTER", children(path)), ("ALONE", [])):
                    q = defaultdict(float, {token: math.exp(log_q) for token, log_q in offered})
                    features = torch.tensor([[q[token], *shares] for token, shares in evidence.items()])
                    found[name].append((features, list(evidence).index(true) if true in evidence else -1))
        proposer.accept(ahead, tapped[anchor : anchor + 3])
        lookup.extend(ahead)
    return found


def fit(seen: list[Case], start: tuple[float, ...]) -> tuple[list[float], list[dict]]:
    """Lookup.rank for all cases at once, and L-BFGS on its constants."""
    features = pad_sequence([case[0] for case in seen], batch_first=True).double()
    q, shares, true = features[..., 0], features[..., 1:], torch.tensor([case[1] for case in seen])
    real, right = shares.sum(-1) > 0, torch.arange(q.shape[1]) == true[:, None]
    constants = torch.tensor(start, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([constants], max_iter=200, line_search_fn="strong_wolfe")

    def probabilities() -> Tensor:
        odds = (q + constants[0].exp()) ** constants[1] * (shares @ constants[2:]).exp() * real
        return odds / (1 + (odds - q).sum(1, keepdim=True))

    def loss() -> Tensor:
        optimizer.zero_grad()
        p = probabilities()
        value = -torch.where(true < 0, 1 - p.sum(1), (p * right).sum(1)).clamp(min=1e-9).log().mean()
        value.backward()
        return value

    optimizer.step(loss)
    p, hit = probabilities().detach()[real], right[real].double()
    bins = [(low <= p) & (p < low + 0.2) for low in (0.0, 0.2, 0.4, 0.6, 0.8)]
    calibration = [dict(tokens=int(b.sum()), said=float(p[b].mean()), true=float(hit[b].mean())) for b in bins]
    return [round(value, 2) for value in constants.tolist()], calibration


def main(settings: Settings) -> None:
    rows = Corpus(tokens).held_out(documents)
    _, [drafter] = load_models([settings.drafter], None)
    found = [cases(drafter, row) for row in rows]
    for name, start in (("WITH_DRAFTER", WITH_DRAFTER), ("ALONE", ALONE)):
        constants, calibration = fit([case for each in found for case in each[name]], start)
        print(f"{name} = {tuple(constants)}\n\n{table(calibration)}")


if __name__ == "__main__":
    configurator.run(main, globals())
