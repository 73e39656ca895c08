#!/usr/bin/env bash
# What the pods of kuberay.yaml run: `pod.sh head`, or `pod.sh worker SECONDS`. Each prints its own logs.
set -euo pipefail

start() {
    trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    ulimit -n "$(ulimit -Hn)"
    echo '{}' >~/ray_bootstrap_config.yaml  # or Ray's head would ask cloud metadata addresses where it is
    local logs=$XDG_STATE_HOME/kvbaton/logs
    (umask 077 && mkdir -p "$logs" && touch "$logs/kvbaton.log" "$logs/access.log")
    tail --quiet --lines=0 --follow=name --retry "$logs/kvbaton.log" "$logs/access.log" 2>/dev/null &
    following=$!
    bash -c "${KUBERAY_GEN_RAY_START_CMD/--block/}"  # it returns once Ray is up; the probes notice if Ray dies
}

run_head() {
    start
    kvbaton serve >/dev/null &  # its progress is in the logs
    deploying=$!
    trap 'kill "$deploying" 2>/dev/null || true; kvbaton stop; sleep 1; exit' TERM
    wait "$deploying"
    wait "$following"
}

# When the whole cluster is deleted, every pod gets SIGTERM at once. Workers must last until the head has drained.
outlast_workers() {
    local deadline=$((SECONDS + $1))
    while pgrep '^ray::Worker' >/dev/null && ((SECONDS < deadline)); do sleep 1; done
}

run_worker() {
    seconds=$1
    trap 'outlast_workers "$seconds"; exit' TERM
    start
    wait "$following"
}

case "${1:-}" in
head) run_head ;;
worker) run_worker "${2:?give the seconds to wait for workers after SIGTERM}" ;;
*) echo "usage: pod.sh head | worker SECONDS" >&2 && exit 2 ;;
esac
