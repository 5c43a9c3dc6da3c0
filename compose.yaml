# A fleet on one Docker host. It needs a .env and a wakeline.toml: see docs/running.md.
name: wakeline

x-wakeline: &wakeline
  build: .
  init: true # reaps the orphaned child processes of stdio MCP servers
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: .env # other settings, model keys, and the variables that wakeline.toml references
  environment:
    WAKELINE_DATABASE_URL: postgresql://wakeline@postgres/wakeline
    # Separate from the URL, where it would need percent-encoding.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?put one in .env, from openssl rand -hex 24}
    WAKELINE_REDIS_URL: redis://redis:6379/0
    WAKELINE_SECRET_KEY: ${WAKELINE_SECRET_KEY:?put one in .env, from openssl rand -base64 32}
    WAKELINE_ADMIN_TOKEN: ${WAKELINE_ADMIN_TOKEN:?put one in .env, from openssl rand -hex 24}
    # In .env, these two set the address on which the Docker host publishes the receiver.
    WAKELINE_HOST: 0.0.0.0
    WAKELINE_PORT: 8787

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # rotates logs, unlike Docker's default driver

x-after-migrate: &after-migrate
  migrate: { condition: service_completed_successfully }
  redis: { condition: service_healthy }

services:
  postgres:
    <<: *service
    image: postgres:18
    command: [postgres, -c, max_connections=300, -c, shared_buffers=256MB, -c, jit=off]
    environment:
      POSTGRES_USER: wakeline
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 256mb
    stop_grace_period: 1m
    healthcheck:
      # Over TCP, because the temporary server of the first start listens on the Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, wakeline]
      interval: 2s
      start_period: 2m

  redis:
    <<: *service
    image: redis:8
    command: [redis-server, --save, ""] # no persistence: it carries only wake-ups
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  migrate:
    <<: *wakeline
    entrypoint: [sh, -c, "wakeline migrate && wakeline apply"]
    volumes:
      - type: bind
        source: ./wakeline.toml
        target: /home/wakeline/wakeline.toml
        read_only: true
        bind: { create_host_path: false }
    depends_on:
      postgres: { condition: service_healthy }

  receiver:
    <<: [*wakeline, *service]
    command: [receiver]
    ports: ["${WAKELINE_HOST:-127.0.0.1}:${WAKELINE_PORT:-8787}:8787"]
    depends_on: *after-migrate
    stop_grace_period: 15s
    healthcheck: &readiness
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h; c = h.HTTPConnection("127.0.0.1", 8787);
          c.request("GET", "/readyz"); raise SystemExit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: [*wakeline, *service]
    command: [worker, --health-port, "8787"]
    healthcheck: *readiness
    depends_on: *after-migrate
    # WAKELINE_SHUTDOWN_SECONDS plus 15 s. An interrupted call may make its turn uncertain.
    stop_grace_period: 40s
    deploy:
      replicas: ${WORKERS:-2}

volumes:
  postgres:
