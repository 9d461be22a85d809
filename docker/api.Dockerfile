ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

COPY . /tmp/source
RUN sh /tmp/source/docker/install.sh api /opt/engine-service && rm -r /tmp/source

RUN useradd --uid 10001 --user-group --create-home --home-dir /data engine-service
USER 10001
WORKDIR /data
ENV PATH=/opt/engine-service/bin:$PATH ENGINE_SERVICE_DATA_DIR=/data ENGINE_SERVICE_LOG_FORMAT=json

EXPOSE 8000
# http.client, because urllib would go through a proxy that the environment names.
HEALTHCHECK --interval=10s --start-period=2m CMD python -c "import http.client as h; \
    c = h.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["engine-service"]
CMD ["serve", "--host", "0.0.0.0", "--workers", "0"]
