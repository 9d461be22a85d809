"""Workers, targets, tokens and health."""
