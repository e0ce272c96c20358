"""Context Tuning: its scores on public tasks, and its speed."""
