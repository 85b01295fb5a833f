# Prefect and MLflow on PostgreSQL, and S3 storage for MLflow's artifacts and DVC's remote. See docs/services.md.
name: sonant

# The image matches the clients' package versions, and disables telemetry.
x-image: &image
  build: {context: .., dockerfile: infra/Dockerfile}
  init: true

x-healthcheck-timing: &healthcheck-timing {interval: 5s, timeout: 5s, retries: 5, start_period: 3m}

# Kept out of the connection URLs, so that it needs no escaping and is never logged.
x-postgres-password: &postgres-password ${POSTGRES_PASSWORD:?set it in infra/.env}

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: sonant
  AWS_SECRET_ACCESS_KEY: &s3-password ${S3_PASSWORD:?set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://s3:8333

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: sonant
      POSTGRES_PASSWORD: *postgres-password
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *healthcheck-timing
      # Uses TCP, which PostgreSQL enables only after the init scripts have run.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sonant, --dbname=postgres]

  s3:
    image: chrislusf/seaweedfs:4.48
    restart: unless-stopped
    stop_grace_period: 1m  # it drains connections for 15 s before closing its files
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1  # SeaweedFS's other interfaces are unauthenticated, so bind them to loopback
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=10000
      - -volume.preStopSeconds=1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.port.lance=0
    environment:
      <<: *s3-keys
      WEED_JWT_FILER_SIGNING_KEY: *s3-password  # authenticates the S3 gateway's gRPC port
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *healthcheck-timing
      # The S3 port responds before the volume server (port 8080) has joined, when reads still fail.
      test:
        - CMD
        - sh
        - -c
        - wget -qO- http://127.0.0.1:8333/healthz && wget -qO- http://127.0.0.1:9333/dir/status | grep -q 127.0.0.1:8080

  buckets:
    <<: *image
    depends_on:
      s3: {condition: service_healthy}
    environment: *s3-client
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"dvc", "mlflow"} - {bucket["Name"] for bucket in s3.list_buckets()["Buckets"]}:
            s3.create_bucket(Bucket=name)

  mlflow:
    <<: *image
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --backend-store-uri=postgresql+psycopg2://sonant@postgres/mlflow
      - --artifacts-destination=s3://mlflow  # the server proxies artifacts, so clients need no S3 credentials
      - --allowed-hosts=127.0.0.1:*,localhost:*,mlflow:5000
    environment:
      <<: *s3-client
      PGPASSWORD: *postgres-password
      # LLM features, disabled because they execute user code or call external hosts.
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]  # macOS reserves port 5000 for AirPlay
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5000/health')"]

  prefect:
    <<: *image
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      PGPASSWORD: *postgres-password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://sonant@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: sonant:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/sonant/prefect-ui  # by default inside the package, which is root's
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4200/api/ready')"]

  # Optional, since it exits without a champion or without SONANT_API_KEY in infra/.env. See docs/serving.md.
  serve:
    <<: *image
    profiles: [serve]
    restart: unless-stopped
    stop_grace_period: 15s  # requests in progress get 10 s to finish
    depends_on:
      mlflow: {condition: service_healthy}
    command: [sonant, serve, --host=0.0.0.0, --port=5001, "--model=${SONANT_MODEL:-models:/sonant@champion}"]
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
      # Compose would enforce `:?` even when this profile is off, so the server enforces it instead.
      SONANT_API_KEY: ${SONANT_API_KEY:-}
    ports: ["127.0.0.1:5001:5001"]
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5001/health')"]

configs:
  databases:
    content: |
      CREATE DATABASE mlflow;
      CREATE DATABASE prefect;

volumes:
  postgres:
  s3:
