# kvbaton on KubeRay 1.1 or later: Llama 3.3 70B, with a prefill and a decode worker of four 80 GB GPUs each.
# It has never been launched. Build and push the image of deploy/Dockerfile, name it in place of YOUR_REGISTRY, and:
#
#   kubectl create secret generic kvbaton --from-file=api-keys --from-file=hub-token \
#       --from-literal=cluster-secret="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kuberay.yaml
#
# docs/deployment.md is the guide.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvbaton
data:
  settings.yaml: |
    version: 1
    model: meta-llama/Llama-3.3-70B-Instruct
    token_source: file:/etc/kvbaton-secret/hub-token
    engine: vllm
    prefill: 1
    decode: 1
    prefill_gpus: 4
    decode_gpus: 4
    # kv_host_cache: 100GB  # raise the workers' /dev/shm and memory by as much

    ray_address: auto
    expect_hosts: 3     # the head and the worker pods
    join_seconds: 1800  # nodes may have to start, and pull the image

    host: 0.0.0.0
    api_key_file: /etc/kvbaton-secret/api-keys
    tenant_file: /etc/kvbaton/tenants.yaml
    log_format: json
    drain_seconds: 120  # keep the workers' wait and both grace periods above it
  tenants.yaml: |
    version: 1
    tenants: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvbaton-models
spec:
  accessModes: [ReadWriteMany]  # so that the model is downloaded once; name a storageClassName that allows it
  resources:
    requests:
      storage: 300Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvbaton-state  # usage by tenant, and the head's logs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: kvbaton  # for clients. KubeRay's own, kvbaton-head-svc, is for Ray
spec:
  selector:
    ray.io/cluster: kvbaton
    ray.io/node-type: head
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvbaton
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    headService:
      spec:
        publishNotReadyAddresses: true  # the head is ready only after the workers have joined it
    rayStartParams:
      num-cpus: "0"  # no actor reserves one, and Ray would start an idle process for each
      object-store-memory: "1000000000"
      include-dashboard: "false"
    template:
      spec:
        terminationGracePeriodSeconds: 160
        automountServiceAccountToken: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: &image YOUR_REGISTRY/kvbaton:gpu
            command: [tini, --, /opt/kvbaton/deploy/pod.sh, head]
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: kvbaton, key: cluster-secret}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            startupProbe:  # two hours, for nodes to start and for 141 GB to download and load
              httpGet: {path: /health/ready, port: http}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: {path: /health/ready, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            livenessProbe:  # three minutes, since kvbaton replaces a router itself and a new head reloads every worker
              httpGet: {path: /health/live, port: http}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 18
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: settings, mountPath: /etc/kvbaton, readOnly: true}
              - {name: secret, mountPath: /etc/kvbaton-secret, readOnly: true}
              - {name: state, mountPath: /var/lib/kvbaton}
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: settings
            configMap: {name: kvbaton}
          - name: secret
            secret: {secretName: kvbaton, defaultMode: 288}  # 0440
          - name: state
            persistentVolumeClaim: {claimName: kvbaton-state}
          - name: models
            persistentVolumeClaim: {claimName: kvbaton-models}
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 16
      rayStartParams:
        num-cpus: "0"
        num-gpus: "4"
        object-store-memory: "1000000000"
        node-manager-port: "6380"
      template:
        spec:
          terminationGracePeriodSeconds: 160
          automountServiceAccountToken: false
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              command: [tini, --, /opt/kvbaton/deploy/pod.sh, worker, "150"]
              env: *env
              ports:
                - {name: raylet, containerPort: 6380}
              # These ask Ray alone. kvbaton watches the workers, and replaces one that hangs.
              startupProbe:
                tcpSocket: {port: raylet}
                periodSeconds: 5
                failureThreshold: 60
              readinessProbe:
                tcpSocket: {port: raylet}
              livenessProbe:
                tcpSocket: {port: raylet}
                failureThreshold: 6
              resources:
                requests: {cpu: "16", memory: 200Gi}
                limits: {memory: 200Gi, nvidia.com/gpu: "4"}
              securityContext: *unprivileged
              volumeMounts:
                - {name: state, mountPath: /var/lib/kvbaton}
                - {name: models, mountPath: /models}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: state  # compiled kernels, and logs, which `kubectl logs` has too
              emptyDir: {}
            - name: models
              persistentVolumeClaim: {claimName: kvbaton-models}
            - name: shared-memory  # the ranks of a worker talk through it
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
