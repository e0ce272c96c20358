"""Our state in a checkpoint, and the checksums and digests that show a damaged or changed input."""
