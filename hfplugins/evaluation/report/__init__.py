"""What `hfplugins report` reads and shows. It imports no torch, so that the command starts at once."""
