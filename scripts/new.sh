#!/usr/bin/env bash
# Makes a service of your own from this template, in a new git repository.
set -euo pipefail
export LC_ALL=C

fail() {
  echo "new.sh: $*" >&2
  exit 1
}

formats="confluent debezium masstransit watermill"
bare= with=
while [ "${1:-}" = --bare ] || [ "${1:-}" = --with ]; do
  if [ "$1" = --bare ]; then
    bare=yes
  else
    shift
    [[ ${1:-} =~ ^(tests|${formats// /|})$ ]] || fail "--with takes one of these parts: $formats tests"
    with="$with $1"
  fi
  shift
done
if [ $# != 2 ] || [[ $2 = -* ]]; then
  fail "usage: scripts/new.sh [--bare [--with PART]...] MODULE DIR, like scripts/new.sh --bare example.com/acme/billing ../billing"
fi
# has PART succeeds if the service gets that part. The template's tests need every format.
has() { [ -z "$bare" ] || [[ "$with " = *" $1 "* || "$with " = *" tests "* ]]; }
module=$1 target=$2 template=$(cd "$(dirname "$0")/.." && pwd)
name=$(echo "$module" | sed -E 's|/v[0-9]+$||; s|.*/||' | tr '[:upper:].' '[:lower:]-')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
command -v go >/dev/null || fail "Go is not installed"
if ! [[ $module =~ ^[A-Za-z0-9][A-Za-z0-9._/-]*$ && $name =~ ^[a-z]([a-z0-9_-]{0,48}[a-z0-9])?$ ]] ||
  ! (cd "$work" && go mod init "$module" 2>/dev/null && ! go list std | grep -x "$module" >/dev/null); then
  fail "$(printf %q "$module") is not a usable module path; write it like example.com/acme/billing, with a last part that starts with a letter"
fi
if [ -d "$template/$name" ] || [ "$name" = amq ]; then
  fail "the name $name is taken, by a folder of the service or by RabbitMQ; end the module path with another"
fi
if [ -e "$target" ] && { [ ! -d "$target" ] || [ -n "$(ls -A "$target")" ]; }; then
  fail "$target exists, and is not an empty folder"
fi

# Copy what git would track. This works on a download without .git too.
git init -q "$work/empty"
mkdir "$work/service"
(cd "$template" && git --git-dir="$work/empty/.git" --work-tree=. ls-files -z --others --exclude-standard | tar -cf - --null -T -) |
  tar -xf - -C "$work/service"

(
  cd "$work/service"
  cp scripts/_new/README.md README.md
  # A line whose last comment is "template", "sample" or "with:PART" belongs to that alone.
  drop=template
  if [ -n "$bare" ]; then
    drop='template|sample'
    rm -r app/demo app/sample*_test.go handlers/{orders,payments,shipping} docs/{duplicates,performance,sample,tutorial}.md docs/*.png
  fi
  for format in $formats; do
    has "$format" || { rm -r "pubsub/format/$format" && drop="$drop|with:$format"; }
  done
  has confluent || has watermill || rm -r pubsub/format/internal/protodata
  if ! has tests; then
    drop="$drop|with:tests"
    # The examples that the docs link to stay.
    find . -name '*_test.go' ! -path './scripts/*' ! -path './handlers/example*' ! -path './idempotency/example*' -delete
    rm -r internal/browsertest pubsub/format/internal/formattest
    sed -E -e 's/ \(`Test[A-Za-z]+`\)//' -e 's/^(\|[^|]*\|)[^|]*\|/\1/' "$template/docs/guarantees.md" >docs/guarantees.md
  fi
  [ -z "$bare" ] || cp -R scripts/_new/bare/. .
  rm -r examples interop scripts/_new scripts/{new,update}.sh scripts/{new,update,released,template}_test.sh

  find . -type f ! -name '*.png' ! -name go.sum | while read -r file; do
    sed -E -e "\\,(#|//|<!--) ($drop)( -->)?\$,d" -e 's, +(#|//|<!--) (sample|with:[a-z]+)( -->)?$,,' \
      -e 's,example\.com/millrace,@MODULE@,g' -e 's,millrace_,@SNAKE@_,g' -e 's,[Mm]illrace,@NAME@,g' \
      -e "s,@MODULE@,$module,g" -e "s,@SNAKE@,${name//-/_},g" -e "s,@NAME@,$name,g" "$file" >"$work/edited"
    cat "$work/edited" >"$file"
  done
  go fmt ./... >/dev/null
  go mod tidy
  printf '# This says where the service came from, for scripts/update.sh in the template.\ncommit=%s\nbare=%s\nwith=%s\n' \
    "$(git -C "$template" rev-parse HEAD 2>/dev/null || echo unknown)" "${bare:-no}" "${with# }" >.template

  git init -q
  git symbolic-ref HEAD refs/heads/main
  git add -A
  git commit -q -m "Start $name" 2>/dev/null || echo "The files are staged. Commit them once git knows your name."
)
mkdir -p "$target"
cp -R "$work/service/." "$target"
printf 'Made %s. Next:\n\n  cd %q\n  go run . dev\n' "$name" "$target"
