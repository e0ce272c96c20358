"""Seeing erosion as it happens, and stopping it."""
