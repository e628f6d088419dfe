# `docker compose up --build --wait` starts all of it. docs/deploy.md is the manual.
name: sluice

x-locked: &locked
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # which rotates

x-check: &check
  interval: 15s
  timeout: 10s
  start_period: 2m
  start_interval: 2s

x-settings: &settings
  SLUICE_MODEL: ${SLUICE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  SLUICE_ENV_FILE: /secrets/sluice/env
  SLUICE_DATA_DIR: /data
  SLUICE_HOST: 0.0.0.0
  SLUICE_PORT: "8000"
  SLUICE_LOG_FORMAT: ${SLUICE_LOG_FORMAT:-json}
  SLUICE_OTLP_TRACES_ENDPOINT: ${SLUICE_OTLP_TRACES_ENDPOINT:-http://collector:4318}

x-sluice: &sluice
  <<: *locked
  image: sluice:cpu
  pull_policy: never  # the `secrets` service builds it
  env_file: [{path: .env, required: false}]
  environment: *settings
  stop_grace_period: ${STOP_GRACE_PERIOD:-40s}  # longer than --drain-timeout
  volumes:
    - models:/models
    - data:/data
    - secrets-sluice:/secrets/sluice:ro

x-replica: &replica
  <<: *sluice
  pid: service:replica
  ipc: service:replica
  depends_on:
    replica: {condition: service_started, restart: true}
    redis: {condition: service_healthy}

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

services:
  # Makes the passwords and keys at the first start, and gives each service only its own.
  secrets:
    <<: *locked
    image: sluice:cpu
    build: {context: ., dockerfile: deploy/sluice.Dockerfile, target: cpu}
    restart: "no"
    network_mode: none
    command: [python, /opt/sluice/make_secrets.py, /secrets, "--redis=redis:6379", "--postgres=postgres:5432"]
    volumes:
      - secrets-sluice:/secrets/sluice
      - secrets-redis:/secrets/redis
      - secrets-postgres:/secrets/postgres
      - secrets-grafana:/secrets/grafana

  gateway:
    <<: *sluice
    init: true
    command: [sluice, gateway]
    ports: ["127.0.0.1:${SLUICE_PORT:-8000}:8000"]
    healthcheck: {<<: *check, test: [CMD, sluice, probe, gateway], start_period: 1h}
    # It therefore stops first, and drains while the replica still runs.
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      scheduler: {condition: service_started}
      worker: {condition: service_started}
      cache_transfer: {condition: service_started}
      stage: {condition: service_started, required: false}

  # Holds the process and IPC namespaces of the next three, as a pod's pause container does.
  # cache_transfer maps the worker's pool through them. And as they outlast a restart of any of the
  # three, the others can see for certain that it has exited, and free the blocks that it held.
  replica:
    <<: *locked
    image: sluice:cpu
    pull_policy: never
    init: true
    ipc: shareable
    shm_size: 1gb
    network_mode: none
    command: [sleep, infinity]
    healthcheck: {<<: *check, test: [CMD, test, -w, /dev/shm]}

  scheduler:
    <<: *replica
    command: [sluice, scheduler]
    healthcheck: {<<: *check, test: [CMD, sluice, probe, scheduler]}

  worker:
    <<: *replica
    command: [sluice, worker]
    # The first start downloads the model.
    healthcheck: {<<: *check, test: [CMD, sluice, probe, worker], start_period: 1h}

  cache_transfer:
    <<: *replica
    command: [sluice, cache-transfer]
    healthcheck: {<<: *check, test: [CMD, sluice, probe, cache-transfer]}

  # Runs if .env has COMPOSE_PROFILES=speech and SLUICE_SPEECH_MODEL=rhasspy/piper-voices.
  stage:
    <<: *sluice
    profiles: [speech]
    image: sluice:speech
    pull_policy: build
    build: {context: ., dockerfile: deploy/sluice.Dockerfile, target: speech}
    init: true
    command: [sluice, stage]
    healthcheck: {<<: *check, test: [CMD, sluice, probe, stage]}
    depends_on:
      redis: {condition: service_healthy}

  redis:
    <<: *locked
    image: redis:7.4.6-alpine
    user: redis
    command: [redis-server, /secrets/redis/redis.conf, --save, "", --port, "6379"]
    volumes: ["secrets-redis:/secrets/redis:ro"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -p 6379 ping | grep -q PONG"]
    depends_on: *after-secrets

  postgres:
    <<: *locked
    image: postgres:17.6-alpine
    user: postgres
    environment:
      POSTGRES_USER: sluice
      POSTGRES_DB: sluice
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - postgres:/var/lib/postgresql/data
      - secrets-postgres:/secrets/postgres:ro
    # Over TCP, as the server that sets up a new database listens on its socket alone.
    healthcheck: {<<: *check, test: [CMD, pg_isready, -q, -h, 127.0.0.1, -U, sluice]}
    depends_on: *after-secrets

  collector:
    <<: *locked
    build: {context: deploy, dockerfile: collector.Dockerfile}
    command: [--config=/etc/otelcol/config.yaml]
    volumes: ["./deploy/monitoring/collector.yml:/etc/otelcol/config.yaml:ro"]
    ports: ["127.0.0.1:${OTLP_PORT:-4318}:4318"]  # for the spans of your own callers
    healthcheck: {<<: *check, test: [CMD, /wget, -qO-, "http://127.0.0.1:13133/"]}

  jaeger:
    <<: *locked
    image: jaegertracing/all-in-one:1.74.0
    command: [--memory.max-traces=50000]
    environment: {COLLECTOR_OTLP_GRPC_HOST_PORT: "0.0.0.0:4317"}
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]
    healthcheck: {<<: *check, test: [CMD, wget, -qO-, "http://127.0.0.1:14269/"]}

  prometheus:
    <<: *locked
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck: {<<: *check, test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]}

  grafana:
    <<: *locked
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/traffic.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/monitoring/datasources.yml:/etc/grafana/provisioning/datasources/sluice.yml:ro
      - ./deploy/monitoring/dashboards.yml:/etc/grafana/provisioning/dashboards/sluice.yml:ro
      - ./deploy/monitoring/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - secrets-grafana:/secrets/grafana:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck: {<<: *check, test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]}
    depends_on: *after-secrets

volumes:
  models:
  data:
  postgres:
  prometheus:
  grafana:
  secrets-sluice:
  secrets-redis:
  secrets-postgres:
  secrets-grafana:
