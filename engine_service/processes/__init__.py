"""Runs a server or a worker: start-up, signals, scratch space and the service's own log."""
