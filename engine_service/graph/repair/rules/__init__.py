"""The rules that `catalog.py` lists. Each takes a `Rewrite` of one node and returns what stands for its outputs."""
