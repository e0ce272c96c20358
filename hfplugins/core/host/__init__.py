"""The only package that wraps or reads the internals of `transformers.Trainer` and of TRL's trainers."""
