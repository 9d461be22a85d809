"""What every use case works with: the stores, row look-ups, child processes and signals."""
