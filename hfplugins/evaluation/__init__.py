"""Measuring a model: probes, judges and their statistics."""
