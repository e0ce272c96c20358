"""StablePrompt: an agent, trained by PPO under an anchor, writes the instruction that a frozen target follows.

`task` turns rows into examples. In each step, `search` samples prompts and has a `target` score them, `callbacks` keep
the best, and `trainer` hands the rewards to PPO. At the end, `ranking` chooses on held-out rows.
"""
