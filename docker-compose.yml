# For one machine: the passwords are public, so every port is on loopback.
#
#   docker compose up --wait                                              # on Kafka
#   BROKER_URL=amqp://local:local@rabbitmq docker compose up --wait       # on RabbitMQ
#   BROKER_URL=sql:// docker compose up --wait                            # on PostgreSQL
#   docker compose --profile citus run --rm on-citus                      # spreads the tables over a Citus cluster
name: millrace

x-often: &often
  interval: 3s
  timeout: 15s
  retries: 40

x-citus-node: &citus-node
  profiles: [citus]
  image: citusdata/citus:13.2
  command: [-c, wal_level=logical, -c, max_connections=400]
  environment:
    POSTGRES_PASSWORD: local
    PGPASSWORD: local # The nodes log in to each other with this.
  healthcheck:
    <<: *often
    test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]

services:
  service:
    build: .
    env_file: [{ path: .env, required: false }]
    environment: # These come before those in .env.
      DATABASE_URL: ${COMPOSE_DATABASE_URL:-postgres://local:local@postgres/local?sslmode=disable}
      HTTP_ADDR: ":8080"
      ADMIN_ADDR: ":8081"
      BROKER_URL: ${BROKER_URL:-kafka://kafka:19092}
      PREVIOUS_BROKER_URL: ${PREVIOUS_BROKER_URL:-}
      API_TOKEN: ${API_TOKEN:-local}
      ADMIN_TOKEN: ${ADMIN_TOKEN:-local}
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    stop_grace_period: 30s
    depends_on:
      postgres: { condition: service_healthy }
      kafka: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, "http://127.0.0.1:8080/readyz"]

  postgres:
    image: postgres:18
    command: [-c, max_connections=400] # for the tests
    environment:
      POSTGRES_USER: local
      POSTGRES_PASSWORD: local
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *often
      # Over TCP: the server that runs during the first start listens only on its socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, local]

  citus-worker-1: *citus-node
  citus-worker-2: *citus-node
  citus:
    <<: *citus-node
    ports: ["127.0.0.1:5433:5432"]

  citus-workers-join:
    profiles: [citus]
    image: citusdata/citus:13.2
    environment: { PGPASSWORD: local }
    entrypoint: [psql, -h, citus, -U, postgres, -c]
    command: ["SELECT citus_set_coordinator_host('citus'), citus_add_node('citus-worker-1', 5432), citus_add_node('citus-worker-2', 5432)"]
    depends_on:
      citus: { condition: service_healthy }
      citus-worker-1: { condition: service_healthy }
      citus-worker-2: { condition: service_healthy }

  # To serve from the cluster afterwards, set COMPOSE_DATABASE_URL to this one's DATABASE_URL.
  on-citus:
    profiles: [citus]
    build: .
    command: [distribute]
    environment: { DATABASE_URL: "postgres://postgres:local@citus/postgres?sslmode=disable" }
    depends_on:
      citus-workers-join: { condition: service_completed_successfully }

  kafka:
    image: apache/kafka:4.1.1
    environment: # setting one discards all of the image's defaults
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *often
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]

  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # its data is stored under the node's name
    environment:
      RABBITMQ_DEFAULT_USER: local
      RABBITMQ_DEFAULT_PASS: local
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *often
      # As root it could create the Erlang cookie first, which the server then cannot read.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]

volumes:
  postgres:
  kafka:
  rabbitmq:
