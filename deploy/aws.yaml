# kvbaton on AWS, with each pool on the GPUs that suit it. It passes Ray's validation, but has never been launched.
# It needs `pip install boto3` and AWS credentials. The model and the pools are in deploy/aws-settings.yaml.
# Ray does not make the placement group, so make it once:
#
#   aws ec2 create-placement-group --region us-east-1 --group-name kvbaton --strategy cluster
cluster_name: kvbaton
max_workers: 6  # Ray counts instances, beside the head. kvbaton asks for more than the least as its traffic grows
idle_timeout_minutes: 1  # kvbaton has already waited when it empties an instance

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, since KV crosses between the hosts
  cache_stopped_nodes: false
  security_group:
    GroupName: kvbaton
    IpPermissions:  # the gRPC and HTTP ports, from inside the default VPC. Ray adds SSH, and traffic between the hosts
      - {IpProtocol: tcp, FromPort: 50051, ToPort: 50051, IpRanges: [{CidrIp: 172.31.0.0/16}]}
      - {IpProtocol: tcp, FromPort: 8000, ToPort: 8000, IpRanges: [{CidrIp: 172.31.0.0/16}]}

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # Ray's head, Redis and the router
    # No actor reserves a CPU, and Ray would start an idle process for each. On AWS it takes the number from here or
    # from the instance type, whatever `ray start` is told. It still fills in the GPUs.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image YOUR_AMI  # Ubuntu 24.04 with NVIDIA's driver 580 or later, as in a Deep Learning Base AMI
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  prefill:  # 4 x L40S: much arithmetic for the price
    min_workers: 1
    max_workers: 3
    resources: {CPU: 0, pool=prefill: 1}  # the label again, since Ray picks a node type to launch by its resources
    labels: {pool: prefill}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      Placement: &near {GroupName: kvbaton}  # KV crosses between the pools, and a connection is faster within a group
  decode:  # 8 x A100: about twice the memory bandwidth
    min_workers: 1
    max_workers: 3
    resources: {CPU: 0, accelerator=A100: 1}
    labels: {pool: decode}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      Placement: *near

# The rest is as in deploy/cluster.yaml, but for the settings file and boto3.
file_mounts:
  ~/.kvbaton/src/settings.yaml: deploy/aws-settings.yaml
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
  - ~/.kvbaton/venv/bin/pip install --quiet boto3  # the head launches the other instances
  - bash ~/.kvbaton/src/host.sh prepare
head_start_ray_commands:
  - ~/.kvbaton/bin/ray start --head --port=6380 --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/.kvbaton/src/host.sh serve
worker_start_ray_commands:
  - bash ~/.kvbaton/src/host.sh join $RAY_HEAD_IP:6380
