# The defaults are meant for production. docs/kubernetes.md explains them, and examples/ has whole clusters.

# No image is published: build one from docker/. Never move a tag, since all pods must run the same code.
image:
  repository: ""
  tag: ""               # in quotes: YAML reads 1.0 and 0123456 as other numbers
  routerRepository: ""  # of a small image from docker/router.Dockerfile, with the same tag; empty: repository
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The deployment file. The chart sets `device` from workers.gpus, and on the CPU gives a rank one core.
deployment: {}

# A new image runs beside the old one until it serves.
blueGreen:
  enabled: true      # false lets a new image replace the old at once, which cuts every stream
  oldImage:
    repository: ""   # empty: image.repository
    tag: ""
    routerRepository: ""  # empty: image.routerRepository
  oldRouters: true   # false drains the old image's routers

# The pods that hold the ranks. Ray's autoscaler adds and removes them as groups come and go.
workers:
  min: 0
  max: 1
  gpus: 8                      # of each pod; 0 runs on the CPU
  gpuResource: nvidia.com/gpu  # or amd.com/gpu
  cpus: 32
  memory: 256Gi                # includes sharedMemory
  sharedMemory: 16Gi           # /dev/shm
  lockMemory: false            # lifts the limit on locked memory, for RDMA, DeepEP and MoRI
  rdma:
    resources: {}              # such as {rdma/ib: 8}
    networks: []               # names of Multus NetworkAttachmentDefinitions
  hostNetwork: false
  idleSeconds: 300             # until a pod without ranks is removed
  drainSeconds: 3600           # for a stopping pod's groups to be replaced and drained
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []              # the taint named by gpuResource is tolerated already
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

router:
  replicas: 2
  otherReleases: []            # in this namespace, whose models these routers serve too
  drainSeconds: 300            # for a stopping router's streams to end
  resources:
    requests: {cpu: 2, memory: 2Gi}
    limits: {memory: 4Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

controller:
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 8Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

head:
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 4Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# GCS fault tolerance: Ray's head keeps its state in Redis, so that the groups outlive it.
faultTolerance:
  enabled: true
  reconnectSeconds: 14400      # for which the groups serve without a head
  redis:
    address: ""                # HOST:PORT of your own; empty runs one
    image: redis:7.4
    size: 2Gi
    storageClass: ""

# Kubernetes leaves a lost node's pods Terminating, and neither KubeRay nor a StatefulSet replaces those.
nodeLoss:
  tolerationSeconds: 30        # until pods other than workers are evicted from an unreachable node
  podReaper: true              # a pod that force-deletes them; its Role may delete any pod in the namespace

# Checkpoints and compiled kernels, mounted at /var/cache/crossfeed.
weights:
  storage: shared              # shared: one volume. node: a folder on each worker's node
  accessMode: ReadWriteMany    # ReadWriteOnce keeps the controller and all workers on one node
  size: 1Ti
  storageClass: ""
  existingClaim: ""
  hostPath: /var/lib/crossfeed # with `node`; it must exist, and be writable by podSecurityContext's user
  hubTokenSecret: ""           # a Secret whose key `token` is a Hugging Face token

# For a pod to start, and for the routers to become ready: fetching and loading the weights included.
startupSeconds: 14400

auth:
  apiKeys: true                # false lets anyone who reaches the Service use the model
  existingSecret: ""           # with api-keys, admin-keys, auth_token and redis-password; empty generates them
  allowOrigins: []             # web pages that may call the API, such as https://chat.example
  sharePrefixCache: false      # true lets API keys hit each other's cached prefixes

tls:
  enabled: false
  existingSecret: ""           # with tls.crt, tls.key and ca.crt; empty generates them
  clientCaSecret: ""           # with ca.crt: demand client certificates from this authority

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

ingress:                       # to the HTTP port
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}              # over the chart's own, which lift ingress-nginx's timeouts, buffering and body limit

gateway:                       # an HTTPRoute and a GRPCRoute, each if it has host names
  parentRefs: []
  httpHostnames: []
  grpcHostnames: []

networkPolicy:
  enabled: true
  clients: []                  # peers that may reach the routers, Prometheus among them; empty admits all
  routersOf: []                # releases that have this one in router.otherReleases
  trusted: []                  # peers that may reach every pod

monitoring:
  podMonitor: false
  rules: false
  dashboard: false             # a ConfigMap that Grafana's sidecar loads
  labels: {}                   # by which your Prometheus selects them

env: []                        # for every Crossfeed container; overrides the chart's, and a section's env overrides it
volumes: []                    # for the workers, the controller and the downloads, such as a proxy's CA bundle
volumeMounts: []
logFormat: json
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
