image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0f3c..., which pins the image whatever the tag says.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # A Hub id, a folder on a volume, or an s3:// or gs:// address. Required, unless `models` has entries.
  id: ""
  # A Hub branch, tag or commit. Give a commit, or pods that start later may serve newer weights.
  revision: ""

# More models, by a short name. Each gets pods, Services and routes of its own. An entry needs its own `model`, and may
# change any other value in this file but the name overrides and extraObjects. See ../examples/several-models.yaml.
models: {}

# Replaces "tokenloom" in names and labels. Set it before you install, since a selector cannot change.
nameOverride: ""
# Replaces the whole name of the resources, which is RELEASE-tokenloom.
fullnameOverride: ""
# For every resource that the chart makes. Pods get the labels too.
commonLabels: {}
commonAnnotations: {}

# The number of servers. Ignored when autoscaling is enabled.
replicas: 1
# Pods in each replica. More than one makes a LeaderWorkerSet, and needs secrets.cluster.
hosts: 1
# With one host, "auto" leaves it to the server, which on a CPU runs a shard for each NUMA node that the pod spans.
shardsPerHost: 1

strategy:
  # Or Recreate, which stops every old replica first.
  type: RollingUpdate
  # A new replica starts before an old one stops. With no spare GPU, set maxUnavailable to 1 and maxSurge to 0.
  rollingUpdate:
    maxUnavailable: 0
    maxSurge: 1

# How many pods a node drain may take at a time.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# More flags for `launcher serve`, such as ["--dtype", "bfloat16"], and more variables, as NAME: "text".
# Both are passed as written: $(NAME) is not expanded.
# A variable may also be NAME: {valueFrom: ...}.
args: []
env: {}
# Secrets and ConfigMaps whose keys all become variables, for the download and the server.
envFrom: []

# For each pod. The number of threads and the size of the KV pool are derived from the limits.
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
  # Key "ca.crt": callers need a client certificate signed by this authority. Needs secrets.tls.
  clientCa: ""
  # Key "secret", of 16 characters or more: the hosts of a replica authenticate each other with it.
  cluster: ""
  # Key "secret", of 16 characters or more: it masks the token ids in cache events. llm-d needs it too.
  cacheEvents: ""

serviceAccount:
  create: false
  # Empty means the resources' name if `create` is set, and otherwise the namespace's default account.
  name: ""
  # Such as the cloud role that may read the weights.
  annotations: {}
  # The server never calls the Kubernetes API, but a sidecar may.
  automountToken: false

# The Service that callers use. It also takes these fields of a Service's spec: type, clusterIP, loadBalancerClass,
# loadBalancerSourceRanges, externalTrafficPolicy, internalTrafficPolicy, trafficDistribution, sessionAffinity,
# sessionAffinityConfig, ipFamilyPolicy and ipFamilies. grpcNodePort and httpNodePort fix the node ports.
service:
  grpcPort: 50051
  httpPort: 3000
  # For sidecars, as in a Service's spec. networkPolicy.clients may reach these too.
  extraPorts: []
  labels: {}
  annotations: {}

# For an Ingress or a route, add the proxy's pods to networkPolicy.clients.
ingress:
  enabled: false
  className: ""
  # Host names. Empty means any.
  hosts: []
  # Prefixes.
  paths: [/]
  # Or grpc, for which most controllers need an annotation.
  port: http
  # As in an Ingress's spec.
  tls: []
  labels: {}
  annotations: {}

# Needs the Gateway API. parentRefs, which is required, hostnames, matches and filters are as in an HTTPRoute.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  # Empty means every path.
  matches: []
  filters: []
  # For a whole reply. 0s means no limit. Empty leaves it to the gateway, whose own limit may cut streams.
  timeout: 0s
  labels: {}
  annotations: {}

# The same for a GRPCRoute. On one listener, it needs other host names than the HTTPRoute.
grpcRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  # Empty means every service but Admin.
  matches: []
  filters: []
  labels: {}
  annotations: {}

# Needs the Gateway API's inference extension. httpRoute then leads to the pool, and not to the Service.
inferencePool:
  enabled: false
  # Required: the Service of an endpoint picker in this namespace, such as llm-d's. Each pool needs its own.
  pickerName: ""
  pickerPort: 9002
  # While the picker is down, FailOpen sends calls to any replica, and FailClose refuses them.
  failureMode: FailOpen
  labels: {}
  annotations: {}

# Tells llm-d what each replica has cached, on port 5557. Needs secrets.cacheEvents and networkPolicy.pickers.
cacheEvents:
  enabled: false
  # tcp://HOST:PORT makes the pods connect to one subscriber, and open no port.
  subscriber: ""
  # Real token ids in place of masked ones. Every subscriber can then read every prompt.
  plainTokens: false

shutdown:
  # New calls are accepted this long after SIGTERM, while the Services drop the pod.
  drainDelaySeconds: 5
  # Then open requests have this long to finish.
  gracePeriodSeconds: 90

# Needs a metrics adapter, such as prometheus-adapter, that serves tgi_queue_size in the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Replicas are added when more requests than this are queued per replica.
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
  # Endpoint pickers, which may reach the HTTP port, the metrics and the cache events.
  pickers: []

# Laid over the chart's own, which meet the `restricted` standard and run as user 10001 with a read-only root.
# A field that is set to null is removed.
podSecurityContext: {}
securityContext: {}

# Containers. One that has no securityContext gets the server's. Init containers run before the download.
initContainers: []
sidecars: []

# One that has no labelSelector gets that of the model's pods.
topologySpreadConstraints: []

# These are copied into every pod unchanged.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
priorityClassName: ""
runtimeClassName: ""
# Fields of a pod's spec that have no value of their own here, such as schedulerName, dnsConfig or resourceClaims.
extraPodSpec: {}

# Whole resources, which are installed unchanged.
extraObjects: []
