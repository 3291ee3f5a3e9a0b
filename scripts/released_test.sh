#!/usr/bin/env bash
# Checks this tree against the released commit: its exported API, its sample, and its data.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/released"
git archive 80af29a | tar -xf - -C "$work/released"

echo "The exported API:"
GOBIN=$work go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5
(cd "$work/released" && "$work/apidiff" -m -w "$work/api" example.com/millrace 2>/dev/null)
"$work/apidiff" -m -incompatible "$work/api" example.com/millrace 2>/dev/null | tee "$work/breaks"
test ! -s "$work/breaks"

echo "The released sample's handlers and tests, unchanged:"
replacements=$(cd "$work/released" && find handlers/orders handlers/payments -type f |
  sed "s,.*,\"&\": \"$work/released/&\"," | paste -sd, -)
echo "{\"Replace\": {$replacements}}" >"$work/overlay.json"
go test -overlay "$work/overlay.json" ./handlers/orders ./handlers/payments

echo "A released replica beside a new one:"
(cd "$work/released" && go build -o "$work/program" .)
KAFKA_HOME=${KAFKA_HOME:-$(scripts/kafka.sh)} TEST_RELEASED_PROGRAM=$work/program \
  go test -count 1 -run TestBesideAReleasedReplica ./app
