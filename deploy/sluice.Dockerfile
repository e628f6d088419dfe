# One image runs every Sluice service but speech. Build it from the repository's root, with
# --target cpu, gpu or speech.
FROM python:3.12.11-slim-bookworm AS base
# Paddle needs OpenMP. Triton builds its launcher with gcc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home sluice \
    && install -d -o sluice -g sluice /models /data \
        /secrets/sluice /secrets/redis /secrets/postgres /secrets/grafana
ENV HF_HOME=/models/huggingface TRITON_CACHE_DIR=/models/triton XDG_CACHE_HOME=/models/cache \
    PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
COPY --chown=sluice deploy/make_secrets.py /opt/sluice/
WORKDIR /data
EXPOSE 8000
CMD ["sluice", "--help"]

FROM base AS gpu
# paddle, paddle-cu126, torch or torch-cu128, as in docs/install.md.
# Their wheels bring CUDA's libraries, and the host lends the driver.
ARG RUNTIME=paddle
RUN --mount=source=requirements,target=/requirements \
    pip install -r /requirements/gpu-${RUNTIME}.txt "psycopg[binary]>=3.2" "pillow>=11.3"
RUN --mount=target=/source,rw pip install --no-deps /source
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM base AS cpu
RUN --mount=source=requirements,target=/requirements pip install -r /requirements/base.txt
RUN --mount=target=/source,rw pip install "/source[postgres,vision]"
USER 10001:10001

# An image of its own, as Piper and its espeak-ng are under the GPL.
FROM base AS speech
RUN --mount=source=requirements,target=/requirements pip install -r /requirements/base.txt
RUN --mount=target=/source,rw pip install "/source[speech]"
USER 10001:10001
