#!/usr/bin/env bash
# Runs the checks that only the template has, after the tests of its own module. It needs golangci-lint.
set -euo pipefail
cd "$(dirname "$0")/.."
KAFKA_HOME=${KAFKA_HOME:-$(scripts/kafka.sh)}
export KAFKA_HOME

# Only one golangci-lint can run at a time, so all that need it are here.
check_new_code() {
  scripts/new_test.sh
  for module in examples/nats interop; do
    (cd "$module" && go vet ./... && golangci-lint run && go test ./...)
  done
}

check_old_code() {
  scripts/update_test.sh
  scripts/released_test.sh
}

# The pipe carries nothing. It runs both sides at once, and fails if either does.
check_new_code >&2 | check_old_code
