image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # Required: a Hub id, or a folder on a volume.
  id: ""
  # A Hub branch, tag or commit. Give a commit, or pods that start later may serve newer weights.
  revision: ""

# Servers. Ignored under autoscaling.
replicas: 1
# Pods in each replica. More than one makes a LeaderWorkerSet, and needs secrets.cluster.
hosts: 1
shardsPerHost: 1

# More flags for `launcher serve`, such as ["--dtype", "bfloat16"], and more variables, as NAME: "text".
# Both arrive as written: $(NAME) is not expanded.
args: []
env: {}

# For each pod. The threads and the KV pool follow the limits.
resources:
  limits:
    cpu: 4
    memory: 8Gi

cache:
  # A PersistentVolumeClaim for /data, which every pod mounts. Without one, each new pod downloads the model.
  claimName: ""

# Names of Secrets that you create. Each turns its feature on.
secrets:
  # Key "token": for a gated or private model.
  hfToken: ""
  # Key "keys": lines of tenant=key.
  apiKeys: ""
  # Key "key": for the admin RPCs.
  adminKey: ""
  # Keys "tls.crt" and "tls.key".
  tls: ""
  # Key "ca.crt": callers must show a certificate that it signed. Needs secrets.tls.
  clientCa: ""
  # Key "secret", of 16 characters or more: the hosts of a replica show it to each other.
  cluster: ""

shutdown:
  # New calls are accepted this long after SIGTERM, while the Services drop the pod.
  drainDelaySeconds: 5
  # Then open requests have this long to finish.
  gracePeriodSeconds: 90

# Needs an adapter that serves tgi_queue_size in the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting requests for each replica.
  targetQueueLength: 4

# A ServiceMonitor and alerts. Needs the Prometheus Operator.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects them.
  labels: {}

# Each list holds NetworkPolicy peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  # Who may reach the gRPC and HTTP ports: by default, this namespace.
  clients:
    - podSelector: {}
  # Who may reach the metrics port, which needs no key and names the tenants.
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# These go into every pod as they are.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
