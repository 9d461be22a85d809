"""Many builds from one request."""
