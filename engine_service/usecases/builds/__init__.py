"""Requests for engines: planning, preflight, the cache, and changes of state."""
