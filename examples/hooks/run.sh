#!/bin/sh
# Start an MLflow server and the receiver on loopback, register a Jasper v1, and watch its v2 appear.
# The store is made in the given folder, or else in a new temporary one. Both servers stop at the end.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
folder=${1:-$(mktemp -d)}
mkdir -p "$folder"
cd "$folder"
unset MLFLOW_TRACKING_URI MLFLOW_REGISTRY_URI MLFLOW_EXPERIMENT_NAME MODELOPS_QUEUE_URL
MODELOPS_WEBHOOK_SECRET=$(python -c 'import secrets; print(secrets.token_hex(32))')
export MODELOPS_WEBHOOK_SECRET MLFLOW_DISABLE_TELEMETRY=true

servers=
trap 'kill $servers 2>/dev/null || true; wait' EXIT
trap 'exit 130' INT TERM

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

# await PATTERN LOG: wait until a line of the log matches, and print it.
await() {
    for _ in $(seq 1500); do
        grep -m 1 -e "$1" "$2" && return
        kill -0 $servers || break
        sleep 0.2
    done
    cat "$2" >&2
    return 1
}

# start LOG COMMAND...: run a server in the background.
start() {
    log=$1
    shift
    printf '\n$ %s &\n' "$*"
    : >"$log"
    "$@" >>"$log" 2>&1 &
    servers="$! $servers"
}

start ui.log modelops ui --port 0
python "$here/../make_jasper.py" .
line=$(await 'export MLFLOW_TRACKING_URI=' ui.log)
export MLFLOW_TRACKING_URI="${line#*=}"

start serve.log modelops hooks serve --rules "$here/rules.yaml" --port 0
line=$(await '^listening on ' serve.log)

show modelops hooks install --url "${line#listening on }"
show modelops import jasper.pt --name jasper --with jasper.toml
echo
await 'jasper@v1: [cr]' serve.log
show modelops hooks jobs
show modelops status

printf "\nTo see the result in the MLflow UI, run: cd '%s' && modelops ui\n" "$PWD"
