#!/usr/bin/env bash
# Makes a service of your own, in a new git repository.
#
#   --bare                 It gets one small module, and not the sample's three.
#   --core MODULE@VERSION  It takes the core from that git host, and holds no copy of it.
source "$(dirname "$0")/lib.sh"

usage() {
  fail "usage: scripts/new.sh [--bare] [--core MODULE@VERSION] MODULE DIR, like scripts/new.sh --bare example.com/acme/billing ../billing"
}

bare='' hosted=''
while [[ ${1:-} = -* ]]; do
  case $1 in
  --bare) bare=yes ;;
  --core)
    shift
    hosted=${1:-}
    [[ $hosted =~ ^[A-Za-z0-9][^@[:space:]]*@[^@[:space:]]+$ ]] ||
      fail "--core takes a module and its version, like github.com/acme/millrace@v1.0.0"
    ;;
  *) usage ;;
  esac
  shift
done
if [ $# != 2 ] || [ -z "$2" ] || [[ $2 = -* ]]; then
  usage
fi
module=$1 target=$2
name=$(echo "$module" | sed -E 's|/v[0-9]+$||; s|.*/||' | tr '[:upper:].' '[:lower:]-')

mkdir "$work/service"
if ! [[ $module =~ ^[A-Za-z0-9][A-Za-z0-9._/-]*$ && $name =~ ^[a-z]([a-z0-9_-]{0,48}[a-z0-9])?$ ]] ||
  ! (cd "$work/service" && go mod init "$module" 2>/dev/null && ! go list std | grep -xF "$module" >/dev/null); then
  fail "$(printf %q "$module") is not a usable module path; write it like example.com/acme/billing, with a last part that starts with a letter"
fi
[[ $module/ != "$core"/* ]] || fail "$core is the core's module path; give the service another, like example.com/acme/billing"
case $name in
amq | deploy | handlers | third_party)
  fail "the name $name is taken, by a folder of the service or by RabbitMQ; end the module path with another"
  ;;
esac
if [ -e "$target" ] && { [ ! -d "$target" ] || [ -n "$(ls -A "$target")" ]; }; then
  fail "$target exists, and is not an empty folder"
fi

# edit FILE ARGUMENT... runs sed on a file in place, which GNU's and macOS's own options do differently.
edit() {
  sed -E "${@:2}" "$1" >"$work/edited"
  cat "$work/edited" >"$1"
}

# The demo must be able to charge an order twice, and a service must not. On Citus a unique column decides the shard.
make_payments_unique() {
  edit handlers/payments/migrations/001_payments.sql \
    -e 's/^-- In the demo .*/-- It is unique as a second line of defence, behind the marker./' \
    -e 's/^( +order_id +text NOT NULL),/\1 UNIQUE,/'
  edit handlers/payments/migrations/002_refunds.sql -e '/^CREATE INDEX payments_order /d'
  edit handlers/payments/payments.go -e 's/(Name: "payments", By:) "wallet_id"/\1 "order_id"/'
}

add_code() {
  if [ -n "$bare" ]; then
    cp -R "$root/scripts/_new/bare/." .
  else
    copy_files . main.go {async,open}api.json handlers/{orders,payments,shipping}
    make_payments_unique
  fi
  copy_files . main_test.go
  for file in {async,open}api.json; do
    edit "$file" -e "s,\"title\": \"millrace\",\"title\": \"$name\","
  done
  find . -name '*.go' | while read -r file; do
    edit "$file" -e "s,\"$core/(handlers/(notes|orders|payments|shipping))\",\"$module/\\1\","
  done
  edit main.go -e "s,\"millrace\",\"$name\","
  go fmt ./... >/dev/null
}

add_build_and_deploy_files() {
  local named=(Dockerfile docker-compose.yml .env.example .dockerignore .gitignore) file
  copy_files . "${named[@]}" .golangci.yml
  for file in "${named[@]}"; do
    edit "$file" -e "\\,$core,!s,millrace,$name,g"
  done
  cp -R "$root/scripts/_new/common/." .
  edit README.md -e "s,@NAME@,$name,"
  copy_files . deploy ':!deploy/*_test.*'
  for file in deploy/prometheus.yml deploy/kubernetes/*; do
    edit "$file" -e "s,millrace,${name//_/-},g" # Kubernetes allows no underscore in a name.
  done
}

add_core() {
  [ -n "$hosted" ] || copy_core
  cp "$root/go.sum" .
  go mod edit -go="$(cd "$root" && go list -m -f '{{.GoVersion}}')" -require="$core@v0.0.0" -replace="$core=${hosted:-./$copy}"
  go mod tidy || fail "Go could not get the core or what it requires${hosted:+; for a private host, set GOPRIVATE}"
}

(
  cd "$work/service"
  add_code
  add_build_and_deploy_files
  add_core
  git init -q
  git symbolic-ref HEAD refs/heads/main
  git add -A --force
  git commit -q -m "Start $name" 2>/dev/null || echo "The files are staged. Commit them once git knows your name."
)
mkdir -p "$target"
cp -R "$work/service/." "$target"
printf 'Made %s. Next:\n\n  cd %q\n  go run . dev\n' "$name" "$target"
