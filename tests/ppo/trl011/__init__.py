"""Runs recorded from `trl==0.11.4`. `make ppo-fixture` records them again."""
