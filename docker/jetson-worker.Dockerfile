# Required: an image with the TensorRT and CUDA toolkit of the JetPack on the host. See docs/reference/docker.md.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-pip python3-venv \
    && rm -r /var/lib/apt/lists/*
# pycuda finds the CUDA toolkit by nvcc.
ENV PATH=/usr/local/cuda/bin:$PATH

ENV ENGINE_SERVICE_BUILDER_PYTHONS=/usr/bin/python3
COPY . /tmp/source
RUN sh /tmp/source/docker/install.sh jetson-worker /opt/engine-service && rm -r /tmp/source

# A Jetson's GPU and DLA devices belong to the group video.
RUN useradd --uid 10001 --user-group --groups video --create-home --home-dir /data engine-service
USER 10001
WORKDIR /data
ENV PATH=/opt/engine-service/bin:$PATH ENGINE_SERVICE_DATA_DIR=/data ENGINE_SERVICE_LOG_FORMAT=json

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all

# The worker touches this file each time it reaches the server.
HEALTHCHECK --interval=15s --start-period=2m CMD find "$ENGINE_SERVICE_DATA_DIR"/work/*/online -mmin -2 | grep -q .
ENTRYPOINT ["engine-service"]
CMD ["worker"]
