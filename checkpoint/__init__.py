"""A drafter on disk: its config, its files, and what each engine accepts."""
