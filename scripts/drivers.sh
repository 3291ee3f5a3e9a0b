#!/usr/bin/env bash
# Runs the tests that docs/guarantees.md names on pgx, and on both drivers behind PgBouncer.
# scripts/test.sh runs them on lib/pq, and installs what they need. Arguments go to go test.
set -euo pipefail
cd "$(dirname "$0")/.."

promised=$(grep -o '`Test[A-Za-z0-9]*`' docs/guarantees.md | tr -d '`' | sort -u | paste -sd '|' -)

# These need a standby, a silent network or a real broker, so -short leaves them out.
slow='TestNothingIsAckedThatAFailoverWouldLose|TestNoEventIsSentBeforeTheStandbyHasIt|TestAReadOnlyNodeIsAnOutageThatEnds'
slow+='|TestAFrozenRelayLosesItsTurn|TestADatabaseOutageOfOverTwentyTriesDropsNothing|TestOrdersSentTwiceAreChargedOnceThroughThreeKills'

# run takes the tests' names, and finds their packages. The driver is the same under every broker, so one broker is enough.
run() {
  local packages
  read -ra packages <<<"$(git grep -lE "^func ($1)\(" -- '*_test.go' \
    ':!internal/consume/simulator' ':!pubsub/format' ':!app/contract' ':!internal/store/ticks/cron' ':!internal/fingerprint' \
    ':!internal/store/ledger' ':!interop' ':!examples' ':!scripts' |
    xargs -n 1 dirname | sort -u | sed 's|^|./|' | xargs)"
  echo "TEST_DRIVER=$TEST_DRIVER TEST_PGBOUNCER=${TEST_PGBOUNCER:-}"
  go test -count 1 -p 1 -parallel 4 -run "^($1)\$" -skip '/kafka|/rabbitmq' "${@:2}" "${packages[@]}"
}

KAFKA_HOME=${KAFKA_HOME:-$(scripts/kafka.sh)}
export KAFKA_HOME

TEST_DRIVER=pgx go test -count 1 -p 1 -parallel 4 "$@" ./internal/connect ./idempotency
TEST_DRIVER=pgx run "$slow" "$@"
TEST_DRIVER=pgx run "$promised" -short "$@"
TEST_DRIVER=pgx TEST_PGBOUNCER=1 run "$promised" -short "$@"
TEST_DRIVER=pq TEST_PGBOUNCER=1 run "$promised" -short "$@"

# An owner's plain pool has none of our deadlines or settings, and does not look for the primary.
on_plain='TestNothingIsAckedThatAFailoverWouldLose|TestAReadOnlyNodeIsAnOutageThatEnds|TestTheServiceWaitsForItsDatabaseAtStart'
TEST_DRIVER=plain-pq run "$on_plain" "$@"
