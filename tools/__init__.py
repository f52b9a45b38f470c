"""Scripts that the core never imports. Run one as `python -m tools.NAME`."""
