# kvbaton on hosts that you reach over SSH. Fill in the hosts and the key, then from the root of the checkout:
#
#   ray up deploy/cluster.yaml                # installs, starts, and returns when the cluster serves
#   ray up deploy/cluster.yaml --no-restart   # rolls out new settings or code under traffic
#   ray down deploy/cluster.yaml
#
# The model and the pools are in deploy/settings.yaml. docs/deployment.md is the guide.
cluster_name: kvbaton

provider:
  type: local
  head_ip: YOUR_HEAD_HOST  # the addresses at which the hosts reach one another; a new head adopts the running cluster
  worker_ips: [YOUR_FIRST_WORKER_HOST, YOUR_SECOND_WORKER_HOST]
  # external_head_ip: 203.0.113.1  # if you reach the head at another address

# To scale by hosts too, with max_workers in the settings. These count worker hosts; by default Ray keeps them all.
# min_workers: 1
# idle_timeout_minutes: 1

auth:
  ssh_user: YOUR_USER
  ssh_private_key: ~/.ssh/YOUR_KEY  # with no passphrase: Ray copies it to the head, which sets up the other hosts

# The rest needs no change.
file_mounts:
  ~/.kvbaton/src/settings.yaml: deploy/settings.yaml
  ~/.kvbaton/src/host.sh: deploy/host.sh
  # The parts of the checkout that are installed. Ray would read all of .venv if the whole folder were named.
  ~/.kvbaton/src/kvbaton: kvbaton
  ~/.kvbaton/src/kvbaton_core: kvbaton_core
  ~/.kvbaton/src/router: router
  ~/.kvbaton/src/prefill_worker: prefill_worker
  ~/.kvbaton/src/decode_worker: decode_worker
  ~/.kvbaton/src/scripts: scripts
  ~/.kvbaton/src/pyproject.toml: pyproject.toml
  ~/.kvbaton/src/constraints.txt: constraints.txt
  ~/.kvbaton/src/README.md: README.md
rsync_exclude: [__pycache__]

auth_mode: token  # `ray up` makes the cluster secret, ~/.ray/auth_token, and copies it to every host

setup_commands:
  - bash ~/.kvbaton/src/host.sh install
head_setup_commands:
  - bash ~/.kvbaton/src/host.sh prepare
head_start_ray_commands:
  - ~/.kvbaton/bin/ray start --head --port=6380 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/.kvbaton/src/host.sh serve
worker_start_ray_commands:
  - bash ~/.kvbaton/src/host.sh join $RAY_HEAD_IP:6380
