# Llama 3.3 70B on four hosts, each with eight 80 GB GPUs. It has not been run: nothing here has run on a GPU.
# To use it, name it in place of deploy/settings.yaml under file_mounts in deploy/cluster.yaml.
version: 1

model: meta-llama/Llama-3.3-70B-Instruct
token_source: file:~/hub-token  # the model is gated
model_cache: /data/models       # 141 GB on each host

engine: vllm
# Eight workers of four GPUs fill the hosts, two on each. Four GPUs hold the weights and leave about 130 GB for KV.
prefill: 3
decode: 5
prefill_gpus: 4
decode_gpus: 4
routers: 2
# The pools are set up alike, so `kvbaton scale` moves workers between them without loading the model again.
vllm_args:
  max_model_len: 32768

# A token's KV takes 328 kB, so a terabyte holds about three million tokens. See docs/caching.md.
# kv_host_cache: 500GB  # in each host's memory; /dev/shm must be as large
# kv_store: /data/kv    # on NVMe, or on a shared file system
# kv_store_size: 4TB

transport: grpc
# kv_interface: ib0  # an 8,192-token prompt makes 2.7 GB of KV, so give it the fastest network
drain_seconds: 120

host: 0.0.0.0
api_key_file: ~/.kvbaton/api-keys
