#!/usr/bin/env bash
# Fetches Apache Kafka's jars into a cache with Maven, and prints a folder to use as KAFKA_HOME:
#
#   export KAFKA_HOME=$(scripts/kafka.sh)         # or name a version: scripts/kafka.sh 4.0.1
set -euo pipefail

fail() {
  echo "kafka.sh: $*" >&2
  exit 1
}

version=${1:-4.4.0}
[[ $version =~ ^4\.[0-9]+\.[0-9]+$ ]] || fail "usage: scripts/kafka.sh [VERSION], with a version from 4.0.1 on"
cache=${XDG_CACHE_HOME:-$HOME/.cache}/apache-kafka
home=$cache/$version

if [ ! -d "$home/libs" ]; then
  command -v mvn >/dev/null || fail "Maven is not installed (apt install maven, or brew install maven)"
  echo "Fetching Apache Kafka $version into $home" >&2
  mkdir -p "$home/bin"
  work=$(mktemp -d "$cache/fetching.XXXXXX")
  trap 'rm -rf "$work"' EXIT

  # The tools depend on Kafka Connect, which nothing here uses.
  dependency() {
    echo "<dependency><groupId>$1</groupId><artifactId>$2</artifactId><version>$3</version><exclusions>"
    for unused in connect-api connect-json connect-runtime; do
      echo "<exclusion><groupId>org.apache.kafka</groupId><artifactId>$unused</artifactId></exclusion>"
    done
    echo "</exclusions></dependency>"
  }
  cat >"$work/pom.xml" <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>kafka-home</artifactId><version>1</version>
  <dependencies>
    $(dependency org.apache.kafka kafka_2.13 "$version")
    $(dependency org.apache.kafka kafka-tools "$version")
    $(dependency org.slf4j slf4j-simple 1.7.36)
  </dependencies>
</project>
POM
  mvn --batch-mode --quiet --file "$work/pom.xml" -DoutputDirectory="$work/libs" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies >&2

  # These are the tools that the docs use, under the names that they have in Apache's download.
  tool() {
    # shellcheck disable=SC2016 # The tool expands these when it runs.
    printf '#!/bin/sh\nexec java -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -cp "$(dirname "$0")/../libs/*" %s "$@"\n' \
      "org.apache.kafka.tools.$2" >"$home/bin/$1"
    chmod +x "$home/bin/$1"
  }
  tool kafka-console-producer.sh ConsoleProducer
  tool kafka-consumer-groups.sh consumer.group.ConsumerGroupCommand
  tool kafka-topics.sh TopicCommand

  # The libs folder appears whole or not at all, so an interrupted fetch starts again.
  mv "$work/libs" "$home/"
fi
echo "$home"
