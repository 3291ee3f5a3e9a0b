# What new.sh and update.sh share. It is read by them, and not run.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
export LC_ALL=C GOWORK=off
unset CDPATH

fail() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

command -v go >/dev/null || fail "Go is not installed"
command -v git >/dev/null || fail "git is not installed"

core=example.com/millrace
copy=third_party/millrace
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# copy_files DIR PATHSPEC... copies those of this repository's files that git does not ignore.
# It asks an empty repository for them, so that it works on a download without .git too.
copy_files() {
  git init -q "$work/empty"
  mkdir -p "$1"
  (cd "$root" && git --git-dir="$work/empty/.git" --work-tree=. ls-files -z --others --exclude-standard -- "${@:2}" |
    tar -cf - --null -T -) | tar -xf - -C "$1"
}

# copy_core gives the service in the current folder what it needs to build, to test and to read the docs.
copy_core() {
  local packages=(app handlers idempotency internal pubsub)
  local sample=(':!handlers/orders' ':!handlers/payments' ':!handlers/shipping' ':!internal/demo')
  local tests=(':!*_test.*' ':!*/testdata/*' ':!internal/testenv/browsertest')
  copy_files "$copy" go.mod go.sum '*.md' docs deploy scripts/kafka.sh "${packages[@]}" "${sample[@]}" "${tests[@]}" ':!scripts/_new' ':!interop'
  copy_files "$copy" examples 'handlers/example*_test.go' 'idempotency/example*_test.go' # The docs link to these.
  checksums >"$copy.sum"
}

# checksums prints a line for each file of the copy, by which update.sh notices an edit.
checksums() {
  find "$copy" ! -type d | sort >"$work/files"
  tr '\n' '\0' <"$work/files" | xargs -0 cksum
}
