"""StablePrompt: the speed of its scoring, and what it finds on public tasks."""
