"""Model folders, and the one decoder that runs every supported family."""
