#!/usr/bin/env bash
# Runs the tests with the race detector, but for those of the scripts. Arguments go to go test.
#
# Tests use the servers in TEST_DATABASE_URL, TEST_KAFKA_URL and TEST_AMQP_URL,
# or else start their own. Those that crash a server always start their own.
# Apache Kafka comes from KAFKA_HOME, or else from scripts/kafka.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
need() { # a Debian package, then the places where its program may be
  local program
  for program in "${@:2}"; do
    command -v "$program" >/dev/null && return
  done
  missing+=("$1")
}
need postgresql postgres /usr/lib/postgresql/*/bin/postgres {/opt/homebrew,/usr/local}/opt/postgresql*/bin/postgres
need pgbouncer pgbouncer /usr/sbin/pgbouncer
need default-jre-headless java
[ -n "${KAFKA_HOME:-}" ] || need maven mvn
need rabbitmq-server rabbitmq-server /usr/lib/rabbitmq/bin/rabbitmq-server {/opt/homebrew,/usr/local}/sbin/rabbitmq-server
need chromium "${TEST_BROWSER:-chromium}"
python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv) # for Confluent's serializers, in interop
need prometheus promtool # for the alerts and the dashboard
need npm npm # for AsyncAPI's parser, in interop
need gcc cc # for the race detector

if [ ${#missing[@]} -gt 0 ]; then
  if command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || [ -n "${CI:-}" ]; }; then
    echo "Installing ${missing[*]} with apt-get."
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
  else
    trap 'echo "Tests that need these were skipped: ${missing[*]}. Install them with apt or brew.${kafka:-}"' EXIT
  fi
fi

[ -n "${KAFKA_HOME:-}" ] || ! command -v mvn >/dev/null || KAFKA_HOME=$(scripts/kafka.sh)
export KAFKA_HOME
[ -n "${KAFKA_HOME:-}" ] && command -v java >/dev/null ||
  kafka=" Nothing ran on Apache Kafka: not the backend contract, the kill tests, TLS, SASL or ACLs."

# The scripts' tests build and lint whole services. Run them with go test ./scripts.
read -ra packages <<<"$(go list ./... | grep -Ev '/(scripts|simulator)$' | xargs)"

# Each simulation has one goroutine, so the race detector would only slow it down.
CGO_ENABLED=0 go test "$@" ./internal/consume/simulator

# One package at a time: each starts servers, and runs its own tests in parallel.
# The race detector is in GOFLAGS, so that a test which runs go test itself finds its packages already compiled.
GOFLAGS="$(go env GOFLAGS) -race" go test -p 1 -parallel 4 -timeout 40m "$@" "${packages[@]}"
