# PostgreSQL, Redis, the API and workers. docs/deployment.md shows how to make the .env it needs.
name: kansmith

x-kansmith: &kansmith
  # No `image`: services build in parallel, and would race to write a shared tag. Each gets
  # a tag of its own, on the same layers.
  build: { context: ., target: cpu }
  pull_policy: build
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Any KANSMITH_* setting, and AWS_* for S3, goes in .env.
  env_file: [{ path: .env, required: false }]
  environment: &urls
    KANSMITH_DATABASE_URL: postgresql://kansmith:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/kansmith
    KANSMITH_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    KANSMITH_STORAGE_URL: ${KANSMITH_STORAGE_URL:-file:///data/files}
  volumes: ["files:/data"]
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }
  logging: &logging
    driver: json-file
    options: { max-size: 50m, max-file: "5" }

x-worker-health: &worker-health
  test: [CMD-SHELL, "find /tmp/heartbeat -mmin -1 | grep -q ."]
  interval: 15s
  start_period: 3m

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      POSTGRES_USER: kansmith
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      POSTGRES_DB: kansmith
    # The image refuses a volume written by an older version. See docs/upgrading.md.
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      start_period: 1m
    logging: *logging

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
    logging: *logging

  migrate:
    <<: *kansmith
    command: [kansmith, migrate]
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *kansmith
    command: [kansmith, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *urls
      KANSMITH_API_KEY: ${KANSMITH_API_KEY:?set it in .env, to 32 characters or more}
    ports: ["${KANSMITH_BIND:-127.0.0.1}:${KANSMITH_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 15s
      start_period: 1m

  # docker compose up --detach --scale worker=4
  worker:
    <<: *kansmith
    command: [kansmith, worker, --heartbeat, /tmp/heartbeat]
    environment:
      <<: *urls
      KANSMITH_SLOTS: ${KANSMITH_SLOTS:-1}
      KANSMITH_THREADS: ${KANSMITH_THREADS:-2}
    healthcheck: *worker-health

  # docker compose --profile gpu up --detach
  gpu-worker:
    <<: *kansmith
    profiles: [gpu]
    build: { context: ., target: cuda }
    command: [kansmith, worker, --heartbeat, /tmp/heartbeat, --gpus, "${KANSMITH_GPUS:-0}"]
    healthcheck: *worker-health
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  files:
  postgres:
  redis:
