"""Models, and the files that requests refer to."""
