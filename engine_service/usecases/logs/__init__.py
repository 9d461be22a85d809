"""Stored logs, and the layers and candidates that are read from them."""
