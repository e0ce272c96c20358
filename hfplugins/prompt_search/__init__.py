"""StablePrompt: an agent, trained by PPO under an anchor, writes the instruction that a frozen target follows."""
