"""What train.py leans on: the ranks, the state of a run, and held-out tau."""
