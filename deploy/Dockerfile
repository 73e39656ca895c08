# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t kvbaton:gpu .                # vLLM and NIXL, for NVIDIA's container toolkit
#   docker build -f deploy/Dockerfile -t kvbaton:cpu --target cpu .   # the built-in engine
#
# docs/deployment.md says how to run them.
FROM python:3.11-slim-bookworm AS cpu

RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps redis-server tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/kvbaton kvbaton \
    && install --directory --owner kvbaton --group kvbaton /var/lib/kvbaton /models

WORKDIR /opt/kvbaton
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable .
COPY deploy/one-host.yaml /etc/kvbaton/settings.yaml

ENV HOME=/var/lib/kvbaton \
    XDG_STATE_HOME=/var/lib \
    HF_HOME=/models \
    KVBATON_CONFIG=/etc/kvbaton/settings.yaml
# Logs, usage, keys and the cluster secret; and models.
VOLUME ["/var/lib/kvbaton", "/models"]
WORKDIR /var/lib/kvbaton
USER 10001:10001

EXPOSE 8000 50051
HEALTHCHECK --start-period=2h --interval=15s --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
# tini reaps the processes that outlive their parents, and passes SIGTERM to `serve` alone.
ENTRYPOINT ["tini", "--", "kvbaton"]
CMD ["serve"]

FROM cpu AS gpu

USER 0
# Triton compiles with gcc as it runs, and NIXL finds RDMA devices through the other two.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && HOME=/root PIP_NO_CACHE_DIR=1 /opt/kvbaton/scripts/install_vllm.sh /usr/local
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
