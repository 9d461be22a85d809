"""A worker's side of a build: its claim, lease and report."""
