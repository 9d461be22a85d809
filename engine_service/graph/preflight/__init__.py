"""Finds what would stop a build, before it is queued."""
