# askwhy on one machine, with gRPC at 127.0.0.1:50051 and HTTP at 127.0.0.1:8080:
#
#   export ASKWHY_TOKEN=$(openssl rand -hex 32) REDIS_PASSWORD=$(openssl rand -hex 32)
#   docker compose up --detach
#
# With --profile monitoring, Prometheus is at 127.0.0.1:9090 and Grafana at 127.0.0.1:3000.
name: askwhy

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {driver: local} # The local driver rotates log files.

services:
  askwhy:
    <<: *confined
    build: {context: ., target: cpu}
    image: askwhy:0.1.0
    command: [serve, all]
    environment:
      ASKWHY_MODEL: # If unset, each default model is loaded on first use.
      ASKWHY_REVISION:
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT: # If unset, there are no traces.
      ASKWHY_TOKEN: ${ASKWHY_TOKEN:?set it to a random secret}
      ASKWHY_LISTEN: 0.0.0.0:50051
      ASKWHY_HTTP: 0.0.0.0:8080
      ASKWHY_METRICS: 0.0.0.0:9464
      ASKWHY_REDIS: redis://:${REDIS_PASSWORD:?set it to a random secret}@redis:6379
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    volumes: ["models:/models"]
    tmpfs: ["/tmp:mode=1777"]
    stop_grace_period: 160s
    depends_on: [redis]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import grpc, os
          from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
          address = os.environ["ASKWHY_LISTEN"].replace("0.0.0.0", "127.0.0.1")
          stub = rpc.HealthStub(grpc.insecure_channel(address))
          reply = stub.Check(pb.HealthCheckRequest(), timeout=5)
          assert reply.status == reply.SERVING
      start_period: 20m

  redis:
    <<: *confined
    image: redis:7.2-alpine
    user: redis
    command:
      [redis-server, --bind, 0.0.0.0, --requirepass, "${REDIS_PASSWORD}", --save, "",
       --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v2.53.4
    ports: ["127.0.0.1:9090:9090"]
    networks:
      default: {aliases: [askwhy-prometheus]}
    volumes:
      - ./k8s/components/monitoring/scrape-compose.yaml:/etc/prometheus/prometheus.yml:ro
      - ./k8s/components/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    tmpfs: ["/tmp:mode=1777", "/var/lib/grafana:mode=1777,exec"]
    volumes:
      - ./k8s/components/monitoring/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
      - ./k8s/components/monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/askwhy.yaml:ro
      - ./k8s/components/monitoring/datasources.yaml:/etc/grafana/provisioning/datasources/askwhy.yaml:ro

volumes:
  models:
  prometheus:
