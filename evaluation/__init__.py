"""How good a drafter is: prompts, replay, scores, and the peers that bench.py times."""
