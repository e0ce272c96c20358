"""Ways in through a framework's own plugin interface."""
