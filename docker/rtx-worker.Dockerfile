ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

COPY . /tmp/source
RUN sh /tmp/source/docker/install.sh rtx-worker /opt/engine-service && rm -r /tmp/source

RUN useradd --uid 10001 --user-group --create-home --home-dir /data engine-service
USER 10001
WORKDIR /data
ENV PATH=/opt/engine-service/bin:$PATH ENGINE_SERVICE_DATA_DIR=/data ENGINE_SERVICE_LOG_FORMAT=json

# The worker touches this file each time it reaches the server.
HEALTHCHECK --interval=15s --start-period=2m CMD find "$ENGINE_SERVICE_DATA_DIR"/work/*/online -mmin -2 | grep -q .
ENTRYPOINT ["engine-service"]
CMD ["worker"]
