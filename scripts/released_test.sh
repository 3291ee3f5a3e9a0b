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
(cd "$work/released" && "$work/apidiff" -w "$work/handlers" ./handlers)
"$work/apidiff" -m -incompatible "$work/api" example.com/millrace >"$work/everything" 2>/dev/null
"$work/apidiff" -allow-internal -incompatible "$work/handlers" ./internal/engine >"$work/moved"

# apidiff does not follow an alias into another package, and reports every use of such a type as "changed from X to X".
# So those lines are left out, and the types that moved are compared with their new definitions.
{
  sed -e 's,example.com/millrace/internal/engine\.,,g' -e '/: changed from \(.*\) to \1$/d' "$work/everything"
  sed -En '/^- (\(\*)?(Consumer|Event|Module|Outcome|Pipeline|Route|Runtime)[:.)]/p' "$work/moved"
} | tee "$work/breaks"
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
