# The settings for deploy/aws.yaml. Each pool keeps to the hosts that suit it.
version: 1

model: Qwen/Qwen2.5-7B-Instruct
engine: vllm

prefill: 4
prefill_hosts: [pool=prefill]     # a label from deploy/aws.yaml
decode: 8
decode_hosts: [accelerator=A100]  # as Ray names the GPU

# max_workers: 36  # each pool then grows with its traffic, on as many instances as aws.yaml allows; see docs/scaling.md

# kv_host_cache: 100GB     # keeps evicted KV in each host's memory; see docs/caching.md
# kv_store: /mnt/fsx/kv    # and in a folder, which outlasts the instances if it is on a shared file system
# kv_store_size: 1TB

join_seconds: 1800  # for the instances to boot and install

host: 0.0.0.0
api_key_file: ~/.kvbaton/api-keys
