"""The `engine-service` command. Each command imports only what it needs, so that the light ones start fast."""
