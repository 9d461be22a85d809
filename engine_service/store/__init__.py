"""Tables, transactions, and the stores for blobs and logs."""
