#!/usr/bin/env bash
# Makes a service of your own from this template, in a new git repository.
set -euo pipefail
export LC_ALL=C

fail() {
  echo "new.sh: $*" >&2
  exit 1
}

bare=
if [ "${1:-}" = --bare ]; then
  bare=yes
  shift
fi
if [ $# != 2 ] || [[ $2 = -* ]]; then
  fail "usage: scripts/new.sh [--bare] MODULE DIR, like scripts/new.sh --bare example.com/acme/billing ../billing"
fi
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
  # A line whose last comment is "template" or "sample" belongs to that alone.
  drop=template
  if [ -n "$bare" ]; then
    drop='template|sample'
    rm -r app/demo app/sample*_test.go handlers/{orders,payments,shipping} docs/{duplicates,performance,sample,tutorial}.md docs/*.png
    cp -R scripts/_new/bare/. .
  fi
  rm -r examples interop scripts/_new scripts/{new,update}.sh scripts/{new,update,released}_test.sh

  find . -type f ! -name '*.png' ! -name go.sum | while read -r file; do
    sed -E -e "\\,(#|//|<!--) ($drop)( -->)?\$,d" -e 's, (#|//|<!--) sample( -->)?$,,' \
      -e 's,example\.com/millrace,@MODULE@,g' -e 's,millrace_,@SNAKE@_,g' -e 's,[Mm]illrace,@NAME@,g' \
      -e "s,@MODULE@,$module,g" -e "s,@SNAKE@,${name//-/_},g" -e "s,@NAME@,$name,g" "$file" >"$work/edited"
    cat "$work/edited" >"$file"
  done
  go fmt ./... >/dev/null
  go mod tidy
  printf '# This says where the service came from, for scripts/update.sh in the template.\ncommit=%s\nbare=%s\n' \
    "$(git -C "$template" rev-parse HEAD 2>/dev/null || echo unknown)" "${bare:-no}" >.template

  git init -q
  git symbolic-ref HEAD refs/heads/main
  git add -A
  git commit -q -m "Start $name" 2>/dev/null || echo "The files are staged. Commit them once git knows your name."
)
mkdir -p "$target"
cp -R "$work/service/." "$target"
printf 'Made %s. Next:\n\n  cd %q\n  go run . dev\n' "$name" "$target"
