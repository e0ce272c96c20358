"""Whether `compare` can be believed, and how long it takes."""
