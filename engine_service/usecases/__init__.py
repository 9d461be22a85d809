"""The use cases, by subject. They own the transactions. In each, `read` only looks and `write` changes things."""
