"""The REST routes, by subject. Every router in a module of this package is served."""
