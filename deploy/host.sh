#!/usr/bin/env bash
# What `ray up` runs on the hosts. All that it installs, but for system packages, is under ~/.kvbaton.
set -euo pipefail
export RAY_AUTH_MODE=token  # as `ray up` does, which cron does not

root=~/.kvbaton
src=$root/src
python=$root/venv/bin/python
bootstrap=~/ray_bootstrap_config.yaml  # the cluster file as JSON, which only the head has
started_with=$root/started-with.json   # the same, as it was when Ray started on listed hosts
membership=$root/state/membership.json # which head this host follows
adopting=$root/state/adopting          # there from an adoption until the cluster serves
relay=127.0.0.2:6378                   # where the agent forwards to it

fail() {
    echo "error: $*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo -n "$@"; fi
}

system_install() {
    if has apt-get; then
        as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
    else
        has dnf && as_root dnf install -y "$@"
    fi
}

make_environment() {
    local found
    found=$(sh "$src/scripts/find_python.sh")
    [ -n "$found" ] && "$found" -m venv --clear "$root/venv" >/dev/null 2>&1
}

# Every host: Python, and this checkout's dependencies. The code itself reaches the actors through Ray.
install() {
    exec 9>"$root/install.lock"
    flock 9
    if [ ! -x "$root/venv/bin/pip" ]; then
        for packages in "" python3-venv python3.11-venv python3.12 python3.11; do
            { [ -z "$packages" ] || system_install "$packages"; } && make_environment && break
        done || fail "$(hostname) has no Python 3.11, 3.12 or 3.13 with venv, and it could not be installed"
    fi
    local wanted
    wanted=$(cat "$src/pyproject.toml" "$src/constraints.txt" | cksum)
    if [ "$(cat "$root/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing kvbaton and its dependencies, which takes some minutes"
        "$python" -m pip install --quiet --disable-pip-version-check --constraint "$src/constraints.txt" \
            --editable "$src"
        echo "$wanted" >"$root/installed"
    fi
    SUDO="sudo -n" sh "$src/scripts/install_vllm.sh" "$root/venv" --if-gpu

    mkdir -p "$root/bin"
    ln -sf "$root/venv/bin/kvbaton" "$root/bin/kvbaton"
    printf '#!/bin/sh\nexec bash ~/.kvbaton/src/host.sh ray "$@"\n' >"$root/bin/ray"
    chmod +x "$root/bin/ray"
    local path='export PATH="$HOME/.kvbaton/bin:$PATH"  # for `ray down` and `ray exec`'
    grep -qsF "$path" ~/.bashrc || printf '\n%s\n' "$path" >>~/.bashrc
    exec 9>&-
}

# The head, while the cluster that may be running is still untouched.
prepare() {
    local adopts=""
    if ! head_runs && can_adopt; then
        adopts=yes
        echo "The hosts run a cluster, which this one will take over as its head"
    elif rolling_out; then
        head_runs || fail "Ray is not running on the head; run \`ray up\` without --no-restart"
        [ "$(cluster 'sorted(hosts)')" = "$(cluster 'sorted(started_hosts)')" ] ||
            fail "worker_ips cannot change in a rollout; run \`ray up\` without --no-restart"
    fi
    equip
    kvbaton serve --check
    on_workers "cannot be reached over SSH, or has no rsync" check_worker
    if [ -z "$adopts" ] && [ ! -f "$started_with" ]; then  # a restart would remove their copies of the keys
        on_workers "belongs to a cluster that this head cannot adopt. Check the secret and port 6377, or run \`ray down\`" is_free
    fi
    on_workers "could not be set up" install_worker
    on_workers "does not have the head's $("$python" -V), and Ray needs one version on every host" compare_python
    if rolling_out; then
        start_head
        serve
    fi
}

rolling_out() { [ "$(cluster 'config["no_restart"]')" = True ]; }

# Redis keeps this host's copy of Ray's state, and cron starts the agent after a reboot.
equip() {
    has crontab || system_install cron || { system_install cronie && as_root systemctl enable --now crond; } || true
    has redis-server || has valkey-server && return
    if system_install redis-server || system_install redis || system_install valkey; then
        # The cluster runs its own, with a password, and `ray down` must leave none.
        as_root systemctl disable --now redis-server >/dev/null 2>&1 || true
    elif head_runs || node_runs; then  # a rollout can do without
        echo "Warning: $(hostname) has no Redis, which it needs from the next restart on"
    else
        fail "$(hostname) has neither redis-server nor valkey-server, and none could be installed"
    fi
}

serve() {
    local least='sum(kind.get("min_workers", 0) for kind in kinds)'  # the hosts that Ray starts unasked
    KVBATON_EXPECT_HOSTS=$(cluster "','.join(hosts) if 0 < len(hosts) <= $least else 1 + $least") kvbaton serve
    rm -f "$adopting"
    mkdir -p "$root/last-served"
    mirror "$src" "$root/last-served/src"
    cp "$bootstrap" "$root/last-served/cluster.json"
}

# Ray can restart the supervisor only if its arguments went inside the call, and not through the object store.
kvbaton() {
    RAY_max_direct_call_object_size=8000000 "$root/venv/bin/kvbaton" "$@" --config "$src/settings.yaml" --ray-address auto
}

# After a failure, Ray believes that the head still has the files of the last success, and would not send them again.
restore_on_failure() {
    trap '[ $? -eq 0 ] || restore' EXIT
    trap 'exit 1' HUP INT TERM
}

restore() {
    [ -f "$root/last-served/cluster.json" ] || return 0
    mirror "$root/last-served/src" "$src"
    cp "$root/last-served/cluster.json" "$bootstrap"
}

mirror() { rsync -a --checksum --delete "$1/" "$2/"; }

# Prints a Python expression of the cluster file.
cluster() {
    "$python" -c '
import json, os, sys
config, started_with = (json.load(open(path)) if os.path.exists(path) else {"provider": {}} for path in sys.argv[1:3])
hosts, started_hosts = (each["provider"].get("worker_ips", []) for each in (config, started_with))
kinds = config["available_node_types"].values()
print(eval(sys.argv[3]))' "$bootstrap" "$started_with" "$1"
}

# Runs a function for each listed worker host at once. Ray would do its own set-up out of sight, and not say if it failed.
on_workers() {
    local complaint=$1 action=$2 which=${3:-hosts} host failed=""
    local -A jobs=()
    user=$(cluster 'config["auth"]["ssh_user"]')
    ssh="ssh -4 -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=10 -o LogLevel=ERROR"
    ssh+=" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"  # as Ray connects
    if [ -f ~/ray_bootstrap_key.pem ]; then ssh+=" -o IdentitiesOnly=yes -i $HOME/ray_bootstrap_key.pem"; fi
    for host in $(cluster "' '.join($which)"); do
        ("$action" "$user@$host" </dev/null 2>&1 | sed -u "s/^/$host: /") &
        jobs[$host]=$!
    done
    for host in "${!jobs[@]}"; do wait "${jobs[$host]}" || failed+=" $host"; done
    [ -z "$failed" ] || fail "the worker host$failed $complaint"
}

check_worker() { $ssh "$1" 'command -v rsync >/dev/null && mkdir -p .kvbaton'; }

is_free() { $ssh "$1" '[ ! -e .kvbaton/state/membership.json ]'; }

# In an interactive shell, as Ray does on the head, or ~/.bashrc might not offer the same Python and variables.
run_on() { $ssh -tt "$1" "bash --login -i -c 'source ~/.bashrc; bash ~/.kvbaton/src/host.sh ${*:2}'"; }

install_worker() {
    rsync -a --rsh "$ssh" --exclude __pycache__ --exclude '*.egg-info' "$src/" "$1:.kvbaton/src/" &&
        run_on "$1" install_listed
}

install_listed() {
    install
    equip
}

compare_python() { $ssh "$1" '.kvbaton/venv/bin/python -V' | grep -xF "$("$python" -V)" >/dev/null; }

stop_worker() { $ssh "$1" '[ ! -e .kvbaton/installed ] || bash .kvbaton/src/host.sh leave'; }

real_ray() { "$python" -m ray.scripts.scripts "$@"; }

host() { (cd "$root/bin" && exec "$python" -m kvbaton.cluster.host "$@"); }  # in a folder with nothing to import

# Prints the folders in /proc of this user's processes with that name.
own_processes() {
    local name
    while read -r name; do
        if [ -O "$name" ]; then echo "${name%/comm}"; fi
    done < <(grep -lsxE "$1" /proc/[0-9]*/comm)
}

head_runs() { [ -n "$(own_processes gcs_server)" ]; }

# Whether this host has a Ray node for workers and routers, as opposed to the head's control node.
node_runs() {
    local process
    for process in $(own_processes raylet); do
        if grep -qsF "$root/venv" "$process/cmdline" && ! grep -qsF kvbaton/control "$process/cmdline"; then return; fi
    done
    return 1
}

stop_ray() {
    if [ -n "$(own_processes 'raylet|gcs_server')" ]; then real_ray stop --force >/dev/null; fi
    rm -rf "/dev/shm/kvbaton-$(id -u)-"*  # kv_host_cache; no cluster outlives Ray
}

leave() {
    if [ -f "$membership" ]; then mv "$membership" "$root/left.json"; fi
    schedule ""
    stop_agent
    stop_ray
    rm -rf "$root/state"
}

set_up_for_ray() {
    export RAY_gcs_rpc_server_reconnect_timeout_s=100000000  # nodes wait for the head for as long as it is away
    export RAY_enable_autoscaler_v2=0  # with listed hosts, v2 can leave one out for good
    export AUTOSCALER_NODE_START_WAIT_S=31536000  # or a host that is down for 15 minutes is never taken back
    export AUTOSCALER_UPDATE_INTERVAL_S=2
    export AUTOSCALER_METRIC_PORT=65536  # no such port: Ray has no switch for this server, which asks for no secret
    export RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
    unset OMP_NUM_THREADS
    ulimit -n "$(ulimit -Hn)" 2>/dev/null || true
    cd "$root/bin"  # a folder with nothing to import
}

start_node() {
    if node_runs; then return; fi
    set_up_for_ray
    local options=(--address "$relay" --node-ip-address "$1" --min-worker-port 10100)
    options+=(--num-cpus=0)  # no actor reserves one, and Ray would start an idle process for each
    if [ -f "$root/labels.yaml" ]; then options+=(--labels-file "$root/labels.yaml"); fi
    real_ray start "${options[@]}" >"$root/ray-start.log" 2>&1 </dev/null || {
        cat "$root/ray-start.log"
        fail "Ray did not start on $(hostname)"
    }
    echo "Started Ray on $(hostname)"
}

# The agent holds agent.lock for as long as it runs.
start_agent() (
    exec 8>"$root/agent.lock"
    if [ ! -f "$membership" ] || ! flock --nonblock 8; then return; fi
    set_up_for_ray
    setsid "$python" -m kvbaton.cluster.host agent </dev/null >"$root/agent.out" 2>&1 &
    echo $! >"$root/agent.pid"
)

stop_agent() {
    flock --nonblock "$root/agent.lock" true && return
    kill "$(cat "$root/agent.pid")" || true
    flock --wait 30 "$root/agent.lock" true || fail "the agent on $(hostname) did not stop within 30 s"
}

# Replaces kvbaton's lines in this user's crontab.
schedule() {
    has crontab || return 0
    local table
    table=$(crontab -l 2>/dev/null) || true
    [ -n "$1" ] || grep -qF .kvbaton/src/host.sh <<<"$table" || return 0
    { grep -vF -e .kvbaton/src/host.sh <<<"$table" | sed '/./,$!d' || true; printf %s "$1"; } | crontab -
}

keep_agent() {
    local command="bash --login -i -c 'source ~/.bashrc; bash ~/.kvbaton/src/host.sh start_agent' >/dev/null 2>&1"
    start_agent
    has crontab && schedule "@reboot $command
* * * * * flock --nonblock ~/.kvbaton/agent.lock true && $command
" || echo "Warning: $(hostname) has no cron, so its agent does not start by itself after a reboot"
}

own_address() { cut -d ' ' -f 3 <<<"$SSH_CONNECTION"; }  # the others know this host by the address that was called

# What `ray up` has each listed host do. Its workers and routers run on.
follow() {
    rm -rf "$bootstrap" "$started_with" "$root/last-served"  # in case this host was once a head
    host follow --own "$(own_address)" "$@" >/dev/null
    stop_agent
    keep_agent
}

# What the autoscaler runs on a host that it adds or has lost, and on every host if it has lost its own record.
join() {
    local changed
    changed=$(host follow --own "$(own_address)" --head-host "${1%:*}" --port "${1##*:}")
    if [ -n "$changed" ]; then stop_agent; fi
    keep_agent
    if [ -n "$changed" ] || ! node_runs || ! succeeds host has-node; then
        stop_ray
        start_node "$(own_address)"
    fi
}

# Tells a step's "no", which is status 3, from its failure.
succeeds() {
    "$@" && return
    [ $? -eq 3 ] || exit 1
    return 1
}

stop_everywhere() {
    leave
    [ -e "$bootstrap" ] || return 0
    (on_workers "did not answer, and may still serve; run \`bash ~/.kvbaton/src/host.sh leave\` there" stop_worker \
        '{*hosts, *started_hosts}') || true
}

listed_hosts() { cluster '",".join([config["provider"]["head_ip"], *hosts] if "head_ip" in config["provider"] else [])'; }

can_adopt() { succeeds host restore-files --hosts "$(listed_hosts)"; }

# The autoscaler would bring the secret too late: it runs only once enough hosts follow.
follow_this_head() {
    rsync -a --relative --rsh "$ssh" ~/./.ray/auth_token "$1:" &&
        run_on "$1" follow --head-host "$head" --port "$port" --hosts "$listed"
}

# Starts a new cluster, or adopts the one that the hosts run if this host is not its working head.
start_head() {
    # A laptop that has lost Ray's record in /tmp takes the head for a new one, and asks for a start in any case.
    if head_runs && { rolling_out || [ -f "$adopting" ]; }; then return; fi
    local step=lead head listed port options=("$@")
    if ! head_runs && can_adopt; then step=adopt; else stop_everywhere; fi
    listed=$(listed_hosts)
    head=${listed%%,*}
    port=$(cluster 'config["worker_start_ray_commands"][-1].rpartition(":")[2]')
    if [ -n "$listed" ]; then
        # The autoscaler gets a copy. It cannot add a listed host, and would answer a shorter list by stopping any one.
        cp "$bootstrap" "$started_with"
        options+=(--autoscaling-config "$started_with")
    else
        head=$("$python" -c 'import ray; print(ray.util.get_node_ip_address())')
    fi
    stop_agent
    (
        flock 8  # or cron might start it
        on_workers "could not follow this head" follow_this_head
        host "$step" --own "$head" --port "$port" --hosts "$listed" "${options[@]}"
    ) 8>"$root/agent.lock"
    if [ "$step" = adopt ]; then touch "$adopting"; fi
    keep_agent
    succeeds host has-node --wait 180 || {
        tail -n 20 "$root/agent.log" "$root/agent.out" "$root/ray-start.log"
        fail "Ray did not start on $(hostname) within 180 s"
    }
    echo "Started Ray's head on $(hostname)"
}

# The `ray` on the hosts' PATH. `ray down` runs `ray stop` on the head alone, so that has to reach the workers too.
ray() {
    case "${1:-} ${2:-}" in
    "stop "*) stop_everywhere ;;
    "start --head")
        restore_on_failure
        start_head "${@:3}"
        ;;
    *) real_ray "$@" ;;
    esac
}

case "${1:-}" in
install | prepare | serve)
    restore_on_failure
    "$1"
    ;;
install_listed | follow | join | leave | ray | start_agent | start_node) "$@" ;;
*) fail "usage: host.sh install | prepare | serve | join ADDRESS | leave | ray ARGUMENTS" ;;
esac
