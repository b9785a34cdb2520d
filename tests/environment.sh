# What the scripts that test with Python share. Source it from anywhere.

target=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && realpath -m "${CARGO_TARGET_DIR:-target}")
export PYTHONDONTWRITEBYTECODE=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0
export JAX_PLATFORMS=cpu NO_GCE_CHECK=true ORBAX_DISABLE_TELEMETRY=1 LANGSMITH_TRACING=false

# prepare_python FOLDER REQUIREMENTS [PYTHON] sets $python: to the one given, or else to that of an environment in
# FOLDER. The copy of the list marks an installation that finished.
prepare_python() {
    python=${3:-$1/bin/python}
    if [ -z "${3:-}" ] && ! cmp -s "$2" "$1/requirements.txt"; then
        python3 -m venv --clear "$1"
        "$python" -m pip install --quiet --disable-pip-version-check --no-compile --requirement "$2"
        cp "$2" "$1/requirements.txt"
    fi
}

# JAX, Orbax, TensorStore and Ray look for cloud services, and a page must work offline: they get no network but loopback.
offline() {
    unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}
