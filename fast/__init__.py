"""The same results, sooner. Each fast path is compared with the plain one, and gives way to it if they differ."""
