"""What all methods share. Nothing here imports a method."""
