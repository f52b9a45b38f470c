"""Around the drafter of model.py: its config file, and its cached pass for decoding."""
