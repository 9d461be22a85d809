# Opens the password-protected broker to workers on other machines. See docs/reference/docker.md.
services:
  valkey:
    ports: ["${BROKER_ADDRESS:?set it in .env to the private address of this host}:${BROKER_PORT:-6379}:6379"]
    networks: [outside] # an internal network publishes nothing
