"""Changes to a graph that keep its results: the cuts that users ask for, and repairs of what a builder rejects."""
