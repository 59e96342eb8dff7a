# A registry on PostgreSQL and S3, for trying out on one machine: it has no TLS, and listens on loopback only.
#   printf 'DATABASE_PASSWORD=%s\nS3_SECRET=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) > .env
#   docker compose up --build --wait
#   docker compose exec -T registry kvgraft token create admin --admin '*' |
#     kvgraft login grpc://localhost:7443 --token-stdin --yes
name: kvgraft

services:
  registry:
    build: {context: ., target: registry}
    command: [serve, --insecure]
    environment:
      KVGRAFT_HOME: /tmp/home
      KVGRAFT_DATABASE: postgresql://kvgraft:${DATABASE_PASSWORD:?see the top of compose.yaml}@database/kvgraft
      KVGRAFT_STORE: s3://kvgraft
      KVGRAFT_S3_ENDPOINT: http://bucket:8333
      KVGRAFT_S3_PUBLIC_ENDPOINT: http://localhost:8333
      AWS_ACCESS_KEY_ID: kvgraft
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?see the top of compose.yaml}
    ports: ["127.0.0.1:7443:7443"]
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 7443))"]
      interval: 5s
      start_period: 60s
    depends_on:
      database: {condition: service_healthy}
      bucket: {condition: service_healthy}

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: kvgraft
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?see the top of compose.yaml}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, kvgraft]
      interval: 5s
      start_period: 60s

  bucket:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for the key, so the rest listens on the container's own loopback.
    command: [server, -s3, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3.ip.bind=0.0.0.0, -master.telemetry=false]
    environment:
      AWS_ACCESS_KEY_ID: kvgraft
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?see the top of compose.yaml}
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["bucket:/data"]
    restart: unless-stopped
    healthcheck:
      # It also makes the bucket, once.
      test:
        - CMD-SHELL
        - printf 's3.bucket.create -name kvgraft\ns3.bucket.list\n' | weed shell -master=127.0.0.1:9333 | grep -q 'kvgraft.*size'
      interval: 5s
      start_period: 60s

volumes:
  database:
  bucket:
