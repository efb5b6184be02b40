# Any Debian-like base with Python 3.11+. To build offline, put wheels in deploy/wheels.
ARG BASE=python:3.12-slim
FROM ${BASE}
RUN command -v ip || (apt-get update && apt-get install -y --no-install-recommends iproute2 && rm -rf /var/lib/apt/lists/*)
COPY . /source
# The compiler is there only while the native data plane is built.
RUN install="python3 -m pip install --no-cache-dir --break-system-packages" builders="gcc libc6-dev libssl-dev" \
    && if [ -d /source/deploy/wheels ]; then $install --no-index --find-links /source/deploy/wheels secoc; \
    else apt-get update && apt-get install -y --no-install-recommends $builders && $install /source \
        && apt-get purge -y --auto-remove $builders && rm -rf /var/lib/apt/lists/*; fi \
    && rm -rf /source \
    && install -d -o 1000 -g 1000 -m 700 /run/secoc /vehicle
COPY deploy/prepare-truck /usr/local/bin/
ENV SECOC_RUNTIME_DIR=/tmp/secoc SECOC_SOFTCAN=/run/secoc/softcan.sock PYTHONUNBUFFERED=1
USER 1000:1000
