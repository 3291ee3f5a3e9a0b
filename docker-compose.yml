# For one machine: the passwords are public, so every port is on loopback.
#
#   docker compose up --wait                                              # on Kafka
#   BROKER_URL=amqp://local:local@rabbitmq docker compose up --wait       # on RabbitMQ
#   BROKER_URL=sql:// docker compose up --wait                            # on PostgreSQL
name: millrace

x-often: &often
  interval: 3s
  timeout: 15s
  retries: 40

services:
  service:
    build: .
    env_file: [{ path: .env, required: false }]
    environment: # These come before those in .env.
      DATABASE_URL: postgres://local:local@postgres/local?sslmode=disable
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
