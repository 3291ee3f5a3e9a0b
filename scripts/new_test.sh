#!/usr/bin/env bash
# Checks both of new.sh's results, and its refusals. It needs golangci-lint.
# With arguments, the full service runs go test with those, and not only the sample's short tests.
set -euo pipefail
template=$(cd "$(dirname "$0")/.." && pwd)
new=$template/scripts/new.sh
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
never grep -rIilE 'wallet|payment|demo|(^|[^.])sample' --exclude-dir=.git --exclude=go.sum "bare one"
never grep -rIiE 'debezium|masstransit|confluent|avro|`Test[A-Z]|with:[a-z]' "bare one"/{README.md,docs,go.mod}
never "$new" example.com/other full
never "$new" --bare --with everything example.com/other refused
for module in "" "two words" https://example.com/a example.com//a example.com/a/ example.com/app example.com/9lives fmt; do
  never "$new" "$module" refused
done
never test -e refused

# Every link in the docs leads to a file, and to a heading in it if it names one.
for page in {full,"bare one","$template"}/{README.md,docs/*.md}; do
  { grep -oE '\]\([^):"]+\)' "$page" || true; } | tr -d ']()' | while IFS='#' read -r file heading; do
    file=$(dirname "$page")/${file:-$(basename "$page")}
    never test ! -e "$file"
    [ -z "$heading" ] || sed -n 's/^#* //p' "$file" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9\n-' | grep -x -- "$heading" >/dev/null ||
      never true "$page links to $file#$heading"
  done
done

# The bare service follows its own README, and adds a handler.
block() { awk -v want="$1" '/^ *```/ { inside = !inside; n += inside; next } inside && n == want { print substr($0, 4) }' README.md; }
(
  cd "bare one"
  { printf 'package notes\n\nimport (\n"context"\n\n"billing/handlers"\n)\n\n' && block 2; } >handlers/notes/tag.go
  block 3 >handlers/notes/migrations/003_tags.sql
  printf 'package notes\n\nimport (\n"testing"\n\n"github.com/stretchr/testify/assert"\n\n"billing/handlers/handlertest"\n)\n\n' \
    >handlers/notes/tag_test.go
  block 4 >>handlers/notes/tag_test.go
  registration=$(grep -o 'handlers.Plain("tags.add"[^`]*' README.md)
  sed "s/\[\]handlers.Consumer{/&\n$registration/" handlers/notes/notes.go >edited && mv edited handlers/notes/notes.go
  go fmt ./handlers/notes >/dev/null
  go vet ./... && golangci-lint run && go test -p 1 -parallel 4 ./...
)
[ $# -gt 0 ] || set -- -short ./handlers/orders ./handlers/payments
(cd full && go vet ./... && go test -p 1 -parallel 4 "$@")
