"""How often the default judge is right."""
