"""PPO beside `trl==0.11.4`, which runs in an environment of its own: `make ppo-bench`."""
