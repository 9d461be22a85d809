"""Thin FastAPI routers over the use cases."""
