"""The one reader of a recipe's data."""
