"""The JSON that travels between the server, its clients and its workers."""
