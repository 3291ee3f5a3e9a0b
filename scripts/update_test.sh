#!/usr/bin/env bash
# Checks that services of the first release take update.sh. It tests the committed template.
# With arguments, it runs all of their tests with those, and not only the handlers' short ones.
set -euo pipefail
template=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export GIT_AUTHOR_NAME=test GIT_AUTHOR_EMAIL=test@localhost GIT_COMMITTER_NAME=test GIT_COMMITTER_EMAIL=test@localhost
[ $# -gt 0 ] || set -- -short ./handlers/...

refused() {
  if "$template/scripts/update.sh" "$1" >output 2>&1 || ! grep -q "$2" output; then
    echo "FAIL: update.sh $1 did not say '$2': $(cat output)" >&2
    exit 1
  fi
}
edit() { sed -e "$1" "$2" >edited && cat edited >"$2"; }

mkdir released
git -C "$template" archive 80af29a | tar -xf - -C released
released/scripts/new.sh --bare example.com/acme/bare bare
released/scripts/new.sh example.com/acme/full full
cp -R bare clash

for service in bare full; do
  # The owner adds a module, and edits one of the template's files.
  cp -R clash/handlers/notes "$service/handlers/memos"
  for file in "$service"/handlers/memos/*.go "$service"/handlers/memos/migrations/*; do
    edit "s/notes/memos/g; s,acme/bare,acme/$service," "$file"
  done
  edit "s,^\t\"example.com/acme/$service/handlers\"\$,&\n\t\"example.com/acme/$service/handlers/memos\",
        s/return \[\]handlers.Module{/&\n\t\tmemos.Module(),/" "$service/app/modules.go"
  edit 's/drainTimeout = 20/drainTimeout = 19/' "$service/app/service/run.go"
  refused "$service" "not committed"
  git -C "$service" add -A
  git -C "$service" commit -qm "Add memos"

  "$template/scripts/update.sh" "$service"
  grep -q 'drainTimeout = 19' "$service/app/service/run.go"
  git -C "$service" diff --exit-code -- handlers/memos handlers/notes app/modules.go
  (cd "$service" && go vet ./... && go test -p 1 -parallel 4 "$@")
done

# A second update changes nothing.
git -C bare add -A
git -C bare commit -qm Update
"$template/scripts/update.sh" bare
test -z "$(git -C bare status --porcelain)"

# A new bare service takes a format that it was made without.
"$template/scripts/new.sh" --bare example.com/acme/bare later
"$template/scripts/update.sh" --with debezium later
grep -q Debezium later/docs/events.md
(cd later && go vet ./pubsub/format && grep -q debezium.Format pubsub/format/format.go)

edit 's/NewRelay(s.background/NewRelay(s.Runtime.DB/' clash/app/service/run.go
git -C clash commit -qam "Change a line that the template changes too"
refused clash "app/service/run.go"
grep -q '^<<<<<<<' clash/app/service/run.go
echo "update.sh passed."
