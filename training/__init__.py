"""What keeps a run alive: set-up, ranks, the optimiser, saved state and the log."""
