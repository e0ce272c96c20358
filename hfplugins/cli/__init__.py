"""The `hfplugins` command."""
