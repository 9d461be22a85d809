"""Retention, verification, moving and upgrades."""
