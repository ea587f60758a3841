"""`train` and `resume`: one runner around the core's training loop, and its callbacks."""
