#!/usr/bin/env bash
# Runs the tests against Spring and Debezium. It needs Java 17, Maven, PostgreSQL and RabbitMQ.
set -euo pipefail
cd "$(dirname "$0")"
libs=$(mktemp -d)
trap 'rm -rf "$libs"' EXIT
mvn --batch-mode --quiet --file java/pom.xml -DoutputDirectory="$libs" \
  org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
KAFKA_HOME=${KAFKA_HOME:-$(../scripts/kafka.sh)} TEST_JAVA_CLASSPATH="$libs/*" \
  go test -count 1 -timeout 20m -run 'TestSpring|TestDebezium' "$@" .
