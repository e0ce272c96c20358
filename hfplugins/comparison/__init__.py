"""Comparing a fine-tuned model with its base: what got worse."""
