"""The contract that every plugin is held to: one file per point, and what they share in `harness`."""
