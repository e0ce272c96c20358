"""A small generator of patient timelines in the manner of CEHR-GPT (Pang et al. 2024), tuned by PPO."""
