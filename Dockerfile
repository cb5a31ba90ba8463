# docker build --target cpu -t askwhy:0.1.0 .
# docker build --target gpu -t askwhy-gpu:0.1.0 .
#
# The image contains no hub model. Its root file system can be read-only if /models and /tmp are
# writable.
ARG BASE=python:3.14-slim

FROM ${BASE} AS system
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp askwhy \
    && install -d -o askwhy -g askwhy /models

FROM system AS builder
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv==0.14.1 \
    && python3 -m venv --without-pip /opt/askwhy
# Bytecode is compiled at build time, because a read-only root file system cannot cache it.
ENV PATH=/opt/uv/bin:$PATH VIRTUAL_ENV=/opt/askwhy \
    UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
WORKDIR /src
COPY pyproject.toml ./

FROM builder AS build-cpu
# torch's default build includes gigabytes of CUDA libraries. To install a custom wheel, mount its
# directory and pass --build-arg TORCH_FROM=--find-links=DIRECTORY.
ARG TORCH_FROM=--torch-backend=cpu
RUN uv pip install "$TORCH_FROM" -r pyproject.toml --extra onnx
COPY . .
RUN uv pip install --no-deps .

FROM builder AS build-gpu
RUN uv pip install -r pyproject.toml --extra onnx-gpu
COPY . .
RUN uv pip install --no-deps .

FROM system AS runtime
# torch looks up the user name, which fails without USER if the cluster assigns an arbitrary uid.
ENV PATH=/opt/askwhy/bin:$PATH HF_HOME=/models HOME=/tmp USER=askwhy
WORKDIR /models
VOLUME /models
USER 10001:10001
EXPOSE 50051 8080
ENTRYPOINT ["askwhy"]
# The server exits unless ASKWHY_TOKEN or another authentication method is configured.
CMD ["serve", "all", "--listen", "0.0.0.0:50051"]

# CUDA comes with torch's wheels, and the driver from the host's container runtime.
FROM runtime AS gpu
# GKE mounts the driver under /usr/local/nvidia without adding it to the loader's search path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-gpu /opt/askwhy /opt/askwhy

FROM runtime AS cpu
COPY --from=build-cpu /opt/askwhy /opt/askwhy
