"""The only package that wraps or reads the internals of `Trainer` and of TRL's trainers."""
