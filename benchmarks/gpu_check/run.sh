#!/bin/sh
# Usage: sh run.sh [--device cpu] [--output DIRECTORY]. PYTHON selects the interpreter.
root=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
# The bundled packages come after the installed ones, so they only fill gaps.
installed=$("$python" -c 'import sys; print(":".join(filter(None, sys.path)))') || exit
export PYTHONPATH="$root/components:$root/pipelines:$root/benchmarks:$root/tests:$installed:$root/site"
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
exec "$python" "$root/benchmarks/gpu_check/check.py" "$@"
