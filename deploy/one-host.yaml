# The settings of kvbaton.service and of the Docker image, at /etc/kvbaton/settings.yaml. docs/settings.md has them all.
version: 1

# model: meta-llama/Llama-3.3-70B-Instruct  # the default is a small one
# token_source: file:/etc/kvbaton/hub-token
# prefill_gpus: 4
# decode_gpus: 4

host: 0.0.0.0
api_key_file: ~/api-keys  # made with one new key if it is missing
# tenant_file: /etc/kvbaton/tenants.yaml

log_stdout: true    # for journalctl and docker logs, beside the files in /var/lib/kvbaton/logs
drain_seconds: 120  # how long open answers get after SIGTERM; allow the stop 30 s more
