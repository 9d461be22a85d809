# Run docker/make-env.sh once, then `docker compose up --detach`. See docs/reference/docker.md.
name: engine-service

x-broker-url: &broker-url redis://:${BROKER_PASSWORD:?run docker/make-env.sh}@valkey:6379/0

x-common: &common
  restart: unless-stopped
  logging:
    driver: local # rotates, unlike the default

x-service: &service
  <<: *common
  init: true # passes signals on, and reaps what a killed builder leaves
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *service
  environment:
    ENGINE_SERVICE_URL: http://api:8000
    ENGINE_SERVICE_TOKEN: ${WORKER_TOKEN:?run docker/make-env.sh}
    ENGINE_SERVICE_BROKER_URL: *broker-url
  networks: [workers]
  depends_on: [api, valkey] # so these stop last, and a draining worker can still report
  stop_grace_period: ${WORKER_STOP_GRACE:-4h10m} # a build's default time limit, and its upload

services:
  api:
    <<: *service
    build:
      context: .
      dockerfile: docker/api.Dockerfile
    environment:
      ENGINE_SERVICE_DATABASE_URL: postgresql://engine_service:${POSTGRES_PASSWORD:?run docker/make-env.sh}@postgres:5432/engine_service
      ENGINE_SERVICE_BROKER_URL: *broker-url
      ENGINE_SERVICE_ADMIN_TOKEN: ${ADMIN_TOKEN:?run docker/make-env.sh}
      ENGINE_SERVICE_WORKER_TOKEN: ${WORKER_TOKEN:?run docker/make-env.sh}
    ports: ["${API_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"]
    networks: [outside, database, workers]
    volumes: ["api-data:/data"]
    depends_on:
      postgres: {condition: service_healthy}
      valkey: {condition: service_healthy}
    stop_grace_period: 30s

  postgres:
    <<: *common
    image: postgres:17
    environment:
      POSTGRES_USER: engine_service
      POSTGRES_DB: engine_service
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env.sh}
    networks: [database]
    volumes: ["database:/var/lib/postgresql/data"]
    shm_size: 256mb
    healthcheck:
      # Over TCP: the temporary server of the first start answers on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=engine_service]
      interval: 5s
      start_period: 1m
    stop_grace_period: 1m

  valkey:
    <<: *common
    image: valkey/valkey:9
    # Messages are only wake-ups, so nothing is saved.
    command: [valkey-server, --save, "", --requirepass, "${BROKER_PASSWORD:?run docker/make-env.sh}"]
    environment:
      REDISCLI_AUTH: ${BROKER_PASSWORD:?run docker/make-env.sh}
    networks: [workers]
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 5s

  rtx-worker:
    <<: *worker
    build:
      context: .
      dockerfile: docker/rtx-worker.Dockerfile

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: docker/gpu-worker.Dockerfile
      args:
        BASE_IMAGE: ${GPU_BASE_IMAGE:-} # `:?` would demand it with the profile off too
        EXTRA: ${GPU_EXTRA:-gpu}
        TENSORRT_VERSION: ${TENSORRT_VERSION:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

networks:
  outside:
  database: {internal: true}
  workers: {internal: true}

volumes:
  api-data:
  database:
