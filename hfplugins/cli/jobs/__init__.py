"""From a recipe to a trainer, for each value of `trainer`."""
