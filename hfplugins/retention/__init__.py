"""Methods that keep a model's alignment through fine-tuning."""
