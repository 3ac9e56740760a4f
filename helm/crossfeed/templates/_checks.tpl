{{/* A Kubernetes quantity, such as 500m or 4Gi, as a number. */}}
{{- define "crossfeed.quantity" -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- $scales := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $unit (toString .)) (get $scales $unit) }}
{{- end }}

{{- define "crossfeed.checkValues" -}}
{{- if not (and .Values.image.repository .Values.image.tag) }}
{{- fail "set image.repository and image.tag. No image is published: build one from docker/, as docs/kubernetes.md says" }}
{{- end }}
{{- if not .Values.deployment.model }}
{{- fail "set deployment.model, to a Hugging Face name or a folder under /var/cache/crossfeed" }}
{{- end }}
{{- range $key, $model := dict "model" .Values.deployment.model "speculation.model" ((.Values.deployment.speculation).model | default "") }}
{{- if and (hasPrefix "/" $model) (not (and (hasPrefix "/var/cache/crossfeed/" $model) (eq $.Values.weights.storage "shared"))) }}
{{- fail (printf "deployment.%s is a folder, so it must be on the shared volume: under /var/cache/crossfeed/, with weights.storage: shared" $key) }}
{{- end }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" (include "crossfeed.name" .)) }}
{{- fail (printf "the release's objects would be named %s, but KubeRay needs at most 40 letters, digits and dashes, with a letter first" (include "crossfeed.name" .)) }}
{{- end }}
{{- /* The API server checks this in a Deployment, but not in a RayCluster, whose head would then never start. */}}
{{- range $name, $request := .Values.head.resources.requests }}
{{- $limit := get ($.Values.head.resources.limits | default dict) $name }}
{{- if and $request $limit (gt (include "crossfeed.quantity" $request | float64) (include "crossfeed.quantity" $limit | float64)) }}
{{- fail (printf "head.resources.requests.%s is %v, above its limit of %v" $name $request $limit) }}
{{- end }}
{{- end }}
{{- range .Values.volumes }}
{{- if has .name (list "api" "config" "shared-memory" "tmp" "weights") }}
{{- fail (printf "volumes has one named %s, as the chart's pods do already: give it another name" .name) }}
{{- end }}
{{- end }}
{{- if and .Values.weights.existingClaim (eq .Values.weights.storage "node") }}
{{- fail "weights.existingClaim needs weights.storage: shared" }}
{{- end }}
{{- if and (eq .Values.weights.accessMode "ReadWriteOnce") (eq .Values.weights.storage "node") }}
{{- fail "weights.accessMode: ReadWriteOnce needs weights.storage: shared" }}
{{- end }}
{{- if and (or .Values.tls.existingSecret .Values.tls.clientCaSecret) (not .Values.tls.enabled) }}
{{- fail "tls.existingSecret and tls.clientCaSecret need tls.enabled" }}
{{- end }}
{{- with .Values.faultTolerance }}
{{- if and .redis.address (not (and .enabled $.Values.auth.existingSecret)) }}
{{- fail "faultTolerance.redis.address needs faultTolerance.enabled, and its password as redis-password in auth.existingSecret" }}
{{- end }}
{{- end }}
{{- if and (or .Values.router.otherReleases .Values.networkPolicy.routersOf) (not .Values.auth.existingSecret) }}
{{- fail "releases behind one endpoint need the same cluster token: set auth.existingSecret to one Secret in all of them" }}
{{- end }}
{{- if has .Release.Name .Values.router.otherReleases }}
{{- fail "router.otherReleases has this release itself" }}
{{- end }}
{{- with .Values.gateway }}
{{- if ne (empty .parentRefs) (empty (concat .httpHostnames .grpcHostnames)) }}
{{- fail "gateway needs both parentRefs, and httpHostnames or grpcHostnames" }}
{{- end }}
{{- end }}
{{- if and .Values.workers.hostNetwork .Values.networkPolicy.enabled (not .Values.networkPolicy.trusted) }}
{{- fail "with workers.hostNetwork, workers have their nodes' addresses, which the NetworkPolicy would shut out: add them to networkPolicy.trusted, as an ipBlock" }}
{{- end }}
{{- end }}

{{- define "crossfeed.checkLayout" -}}
{{- $workers := .Values.workers }}
{{- $device := (include "crossfeed.deployment" . | fromJson).device }}
{{- if ne (eq $device "cpu") (empty $workers.gpus) }}
{{- fail (printf "deployment.device is %s, but workers.gpus is %v" $device $workers.gpus) }}
{{- end }}
{{- if gt (int $workers.min) (int $workers.max) }}
{{- fail (printf "workers.min (%v) is above workers.max (%v)" $workers.min $workers.max) }}
{{- end }}
{{- $unit := regexFind "[MG]i$" $workers.sharedMemory }}
{{- if and $workers.gpus (lt (mul (trimSuffix $unit $workers.sharedMemory) (eq $unit "Gi" | ternary 1024 1)) 1024) }}
{{- fail (printf "workers.sharedMemory is %s, but NCCL and Ray need /dev/shm: give GPU workers 1Gi or more" $workers.sharedMemory) }}
{{- end }}
{{- $demand := include "crossfeed.demand" . | fromJson }}
{{- range $role, $asks := $demand.roles }}
{{- if gt $asks.bundle $demand.perWorker }}
{{- fail (printf "the layout cannot be placed: %s's tensor-parallel ranks need %v %s in one pod, but a worker has %v" $role $asks.bundle $demand.unit $demand.perWorker) }}
{{- end }}
{{- if and (has $asks.all_to_all (list "deepep" "mori")) (gt $asks.group $demand.perWorker) }}
{{- if not (or $workers.rdma.resources $workers.rdma.networks $workers.hostNetwork) }}
{{- fail (printf "the layout cannot be placed: a %s group spans workers, so %s needs RDMA. Set workers.rdma" $role $asks.all_to_all) }}
{{- end }}
{{- end }}
{{- end }}
{{- if gt $demand.max (mulf $demand.perWorker $workers.max) }}
{{- fail (printf "the layout cannot be placed: its groups need up to %v %s, but workers.max is %v and each worker has %v. Raise workers.max to %v, or ask for fewer groups" $demand.max $demand.unit $workers.max $demand.perWorker (divf $demand.max $demand.perWorker | ceil)) }}
{{- end }}
{{- end }}

{{- define "crossfeed.checkCluster" -}}
{{- $needs := dict "ray.io/v1" "the KubeRay operator (1.7 or newer)" }}
{{- if or .Values.monitoring.podMonitor .Values.monitoring.rules }}
{{- $_ := set $needs "monitoring.coreos.com/v1" "the Prometheus operator, which `monitoring` needs," }}
{{- end }}
{{- if .Values.gateway.parentRefs }}
{{- $_ := set $needs "gateway.networking.k8s.io/v1" "the Gateway API, which `gateway` needs," }}
{{- end }}
{{- range $api, $what := $needs }}
{{- if not ($.Capabilities.APIVersions.Has $api) }}
{{- fail (printf "%s is not installed in this cluster. Install it first; or for `helm template`, add --api-versions %s" $what $api) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Refuses a step that would take a stack away from under its streams. */}}
{{- define "crossfeed.checkBlueGreen" -}}
{{- $stacks := (include "crossfeed.stacks" . | fromJson).stacks }}
{{- $planned := dict }}
{{- range $stacks }}{{ $_ := set $planned .name . }}{{ end }}
{{- if ne (len $planned) (len $stacks) }}
{{- fail "blueGreen.oldImage is the same as image" }}
{{- end }}
{{- if and .Values.blueGreen.enabled .Release.IsUpgrade }}
{{- $serving := dict }}
{{- range (lookup "apps/v1" "Deployment" .Release.Namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $ours := and (eq (get $labels "app.kubernetes.io/instance") $.Release.Name) (hasKey $labels "crossfeed/stack") }}
{{- if and $ours (eq (get $labels "app.kubernetes.io/component") "router") (dig "status" "readyReplicas" 0 .) }}
{{- $_ := set $serving (get $labels "crossfeed/stack") (first .spec.template.spec.containers).image }}
{{- end }}
{{- end }}
{{- range $name, $image := $serving }}
{{- if not (hasKey $planned $name) }}
{{- fail (printf "%s is serving, and this upgrade would cut its streams. Keep it as blueGreen.oldImage, then set blueGreen.oldRouters=false, and only then remove it (docs/kubernetes.md). blueGreen.enabled=false replaces it at once" $image) }}
{{- else if not (or (get $planned $name).routers (hasKey $serving (first $stacks).name)) }}
{{- fail (printf "no router of %s is ready yet, so blueGreen.oldRouters=false would leave nothing serving" (first $stacks).image) }}
{{- end }}
{{- end }}
{{- /* A deleted Deployment's pods outlive it for as long as they drain. */}}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $ours := and (eq (get $labels "app.kubernetes.io/instance") $.Release.Name) (hasKey $labels "crossfeed/stack") }}
{{- if and $ours (eq (get $labels "app.kubernetes.io/component") "router") .metadata.deletionTimestamp }}
{{- if not (hasKey $planned (get $labels "crossfeed/stack")) }}
{{- fail (printf "the old image's router %s is still ending its streams, and this upgrade would take their workers away. Wait until that pod has gone" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
