#!/bin/sh
# Make a small Jasper v1 checkpoint in the given folder, import it, and convert it to v2 on a store of its own.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"
unset MLFLOW_TRACKING_URI MLFLOW_REGISTRY_URI MLFLOW_EXPERIMENT_NAME
export MLFLOW_DISABLE_TELEMETRY=true

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

python "$examples/make_jasper.py" .
show modelops import jasper.pt --name jasper --with jasper.toml
show modelops transform --model jasper@v1 --to v2

cat <<END

To see the result in the MLflow UI, run

  cd '$PWD' && '$(command -v modelops)' ui

and open http://127.0.0.1:5000/#/models/jasper/versions/2
END
