"""Context Tuning: train the cache of a few demonstrations, and leave the model as it is."""
