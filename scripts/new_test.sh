#!/usr/bin/env bash
# Checks both of new.sh's results, and its refusals. It needs golangci-lint.
# Arguments go to go test, in place of -short.
set -euo pipefail
new=$(cd "$(dirname "$0")" && pwd)/new.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

never() {
  if "$@"; then
    echo "FAIL: $*" >&2
    exit 1
  fi
}

"$new" example.com/Acme/order-desk/v2 full
"$new" --bare billing "bare one"
never grep -rIil millrace full "bare one"
never grep -rIilE 'wallet|payment|demo|sample' --exclude-dir=.git --exclude=go.sum "bare one"
never "$new" example.com/other full
for module in "" "two words" https://example.com/a example.com//a example.com/a/ example.com/app example.com/9lives fmt; do
  never "$new" "$module" refused
done
never test -e refused

for service in full "bare one"; do
  (cd "$service" && go build ./... && go vet ./... && golangci-lint run && go test -p 1 -parallel 4 "${@:--short}" ./...)
done
