"""Each method on a GPU, at the shapes that people train."""
