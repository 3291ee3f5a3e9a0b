#!/usr/bin/env bash
# Brings a service that new.sh made up to this commit of the template, by a three-way merge.
#
# It makes the service anew from the commit that it came from, and from this one,
# and merges the difference into the service's own files. Nothing is committed.
set -euo pipefail
export LC_ALL=C

first_release=80af29a

fail() {
  echo "update.sh: $*" >&2
  exit 1
}

added=
while [ "${1:-}" = --with ] && [ $# -gt 1 ]; do
  added="$added $2"
  shift 2
done
if [ $# != 1 ] || [[ $1 = -* ]]; then
  fail "usage: scripts/update.sh [--with PART]... DIR, like scripts/update.sh ../billing"
fi
[ -f "$1/go.mod" ] || fail "$1 is not a service: it has no go.mod"
service=$(cd "$1" && pwd)
template=$(cd "$(dirname "$0")/.." && pwd)
[ ! -e "$service/scripts/new.sh" ] || fail "$1 is the template itself; name a service that new.sh made"
git -C "$service" rev-parse --verify -q HEAD >/dev/null 2>&1 || fail "$1 has no git commit yet; commit it first"
[ -z "$(git -C "$service" status --porcelain .)" ] || fail "$1 has changes that are not committed; commit or stash them first"
to=$(git -C "$template" rev-parse HEAD 2>/dev/null) || fail "this copy of the template has no git history; clone it"

# A service of the first release recorded nothing, but its history shows whether it began bare.
recorded() { sed -n "s/^$1=//p" "$service/.template" | tr -d '\r'; }
if [ -f "$service/.template" ]; then
  from=$(recorded commit)
  bare=$(recorded bare)
  with=$(recorded with)
else
  from=$first_release
  bare=yes
  with=
  added=tests # It had them, and they bring every other part.
  [ -z "$(git -C "$service" log -1 --format=%h -- app/demo)" ] || bare=no
fi
git -C "$template" cat-file -e "$from^{commit}" 2>/dev/null ||
  fail "the service came from the commit '$from', which this copy of the template lacks; run git fetch --unshallow, or correct $1/.template"
git -C "$template" merge-base --is-ancestor "$from" "$to" || fail "the service came from $from, which is not behind this commit; pull the template"
module=$(cd "$service" && GOWORK=off go list -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# render COMMIT NAME PARTS makes the service as that commit's own new.sh would.
render() {
  local options=() part
  [ "$bare" = no ] || options=(--bare)
  for part in $3; do
    options+=(--with "$part")
  done
  git clone -q --no-checkout "$template" "$work/template-$2"
  git -C "$work/template-$2" checkout -q --detach "$1"
  "$work/template-$2/scripts/new.sh" ${options[@]+"${options[@]}"} "$module" "$work/$2" >/dev/null
  rm -rf "$work/$2/.git"
}
render "$from" base "$with"
render "$to" theirs "$with $added"
mkdir "$work/ours"
(cd "$service" && git ls-files -z | tar -cf - --null -T -) | tar -xf - -C "$work/ours"

# keep PATH leaves a file or folder out of the merge.
keep() {
  rm -rf "${work:?}/theirs/$1"
  [ ! -e "$work/base/$1" ] || cp -R "$work/base/$1" "$work/theirs/$1"
}
# The starter module and the list of modules are the owner's from the first day, and what the owner deleted stays deleted.
keep handlers/notes
keep app/modules.go
(cd "$work/base" && find . -mindepth 1) | while read -r path; do
  if [ ! -e "$work/ours/$path" ] && [ -e "$work/ours/$(dirname "$path")" ] && [ -e "$work/theirs/$path" ]; then
    keep "$path"
  fi
done
cp "$work/theirs/.template" "$work/record"
rm -f "$work"/{base,ours,theirs}/.template

# The merge happens in a scratch repository, free of the user's hooks and settings.
scratch() {
  GIT_CONFIG_GLOBAL=/dev/null git --git-dir="$work/merge.git" --work-tree="$work/$1" -C "$work/$1" \
    -c user.name=update -c user.email=update@localhost -c merge.directoryRenames=false "${@:2}"
}
commit() {
  scratch "$1" add -A --force
  scratch "$1" commit-tree -m "$1" "${@:2}" "$(scratch "$1" write-tree)"
}
git init -q --bare "$work/merge.git"
mkdir -p "$work/merge.git/info"
printf '%s merge=union\n' go.mod go.sum >"$work/merge.git/info/attributes" # go mod tidy sorts them out below.
base=$(commit base)
scratch theirs update-ref refs/heads/template "$(commit theirs -p "$base")"
scratch ours update-ref HEAD "$(commit ours -p "$base")"
scratch ours merge -q --no-commit --no-ff template >"$work/log" 2>&1 || grep -q CONFLICT "$work/log" || fail "$(cat "$work/log")"
conflicts=$(scratch ours diff --name-only --diff-filter=U)

scratch ours diff -z --name-only --no-renames HEAD | while IFS= read -r -d '' path; do
  if [ -e "$work/ours/$path" ]; then
    mkdir -p "$service/$(dirname "$path")"
    cp -p "$work/ours/$path" "$service/$path"
  else
    rm -f "$service/$path"
  fi
done
cp "$work/record" "$service/.template"

echo "Merged the template from ${from:0:7} to ${to:0:7}. Read docs/upgrading.md for the steps that this upgrade needs."
if [ -n "$conflicts" ]; then
  echo "You and the template both changed these. Each has conflict markers, unless the template moved or removed it:"
  grep CONFLICT "$work/log"
  fail "resolve them, run go mod tidy and the tests, and commit"
fi
(cd "$service" && go mod tidy)
echo "Run the tests, look at git diff, and commit."
