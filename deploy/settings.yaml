# What the cluster serves. docs/settings.md has every setting. The paths in it are on the hosts.
version: 1

model: HuggingFaceTB/SmolLM2-360M-Instruct  # a hub name, or a folder that every host has
# revision: main                     # a branch, tag or commit
# token_source: file:~/hub-token     # for a gated model; read on the head. Or env:NAME
# model_cache: /data/models          # where downloads go, if the home folder's disk is too small
# offline: true                      # use only what the cache holds already

engine: auto     # vLLM if the hosts have GPUs, or else the built-in engine
prefill: 1       # prefill workers, which process prompts
decode: 1        # decode workers, which generate answers
# workers: 4     # in place of those two, for a ratio that follows the traffic
# min_workers: 2
# max_workers: 8 # with this, the total follows the traffic; see docs/scaling.md
routers: 1       # the first runs on the head, and the others spread over the hosts
placement: auto  # or split, or colocated
transport: auto  # how KV travels: grpc, ray or nixl

# Tiers keep the KV that workers evict, so that a prompt is not computed twice. See docs/caching.md.
# kv_host_cache: 20GB                # in each host's memory; /dev/shm must be as large
# kv_store: /data/kv                 # on each host's disk, or on a shared file system; KV reveals prompts
# kv_store_size: 200GB

# Workers spread over the hosts. To choose, list addresses, host names, accelerator=TYPE or LABEL=VALUE.
# prefill_hosts: [accelerator=H100]
# decode_hosts: [10.0.0.3, 10.0.0.4]
# kv_interface: ib0                  # or a network, such as 10.1.0.0/16

host: 0.0.0.0                        # routers listen on every address, on ports 50051 (gRPC) and 8000 (HTTP)
api_key_file: ~/.kvbaton/api-keys    # on the head; made with one new key if it is missing
# tls_cert: ~/tls/fullchain.pem      # on the head
# tls_key: ~/tls/privkey.pem
