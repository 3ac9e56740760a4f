{{/* The deployment file, as JSON. A Ray without workers shows no GPU, so `device` cannot be left to it. */}}
{{- define "crossfeed.deployment" -}}
{{- $deployment := deepCopy .Values.deployment }}
{{- if eq ($deployment.device | default "auto") "auto" }}
{{- $_ := set $deployment "device" (empty .Values.workers.gpus | ternary "cpu" "cuda") }}
{{- end }}
{{- $placement := $deployment.placement | default dict }}
{{- if not (or .Values.workers.gpus $placement.devices_per_rank) }}
{{- $_ := set $deployment "placement" (set $placement "devices_per_rank" 1) }}
{{- end }}
{{- toJson $deployment }}
{{- end }}

{{/*
What the deployment asks of the workers, as JSON, in GPUs or else cores: `perWorker`, the `min` and `max` that all
groups take, and for each of the `roles` that has groups, the size of a `group` and of a `bundle`. A bundle is a TP
group, whose ranks must share a pod.
*/}}
{{- define "crossfeed.demand" -}}
{{- $deployment := include "crossfeed.deployment" . | fromJson }}
{{- $scaling := $deployment.autoscaling | default dict }}
{{- $scales := and (ne ($scaling.policy | default "fixed") "fixed") (not $scaling.dry_run) }}
{{- $share := ($deployment.placement | default dict).devices_per_rank | default 1 }}
{{- $perWorker := .Values.workers.gpus | default .Values.workers.cpus }}
{{- $min := 0.0 }}
{{- $max := 0.0 }}
{{- $roles := dict }}
{{- range $role := list "prefill" "decode" }}
{{- $layout := get $deployment $role | default dict }}
{{- $low := dig "groups" 1 $layout }}
{{- $high := $low }}
{{- if $scales }}
{{- $bounds := get $scaling $role | default dict }}
{{- /* As the controller bounds a role: a colocated deployment stays so, unless prefill has bounds or a schedule. */}}
{{- $hasMin := not (kindIs "invalid" $bounds.min) }}
{{- if or $low $hasMin (eq $role "decode") }}
{{- $low = ternary $bounds.min 1 $hasMin }}
{{- $high = max ($scaling.max_gpus | default 8) $low $high }}
{{- end }}
{{- range $scaling.schedule }}{{ $high = max $high (get . $role | default 0) }}{{ end }}
{{- if not (kindIs "invalid" $bounds.max) }}{{ $high = $bounds.max }}{{ end }}
{{- end }}
{{- $tensor := $layout.tensor_parallel | default 1 }}
{{- $bundle := mulf $tensor $share }}
{{- if gt $bundle 1.0 }}{{ $bundle = ceil $bundle }}{{ end }}
{{- $group := mulf $bundle (divf ($layout.ranks | default 1) $tensor) }}
{{- /* What a pod has left after its last whole bundle is lost. */}}
{{- $taken := divf (mulf (divf $group $bundle) $perWorker) (divf $perWorker $bundle | floor | maxf 1) }}
{{- $min = addf $min (mulf $low $taken) }}
{{- $max = addf $max (mulf $high $taken) }}
{{- if $high }}
{{- $_ := set $roles $role (dict "group" $group "bundle" $bundle "all_to_all" $layout.all_to_all) }}
{{- end }}
{{- end }}
{{- if and $scales $scaling.max_gpus }}{{ $max = minf $max (mulf $scaling.max_gpus $share) }}{{ end }}
{{- $unit := empty .Values.workers.gpus | ternary "cores" "GPUs" }}
{{- dict "unit" $unit "perWorker" $perWorker "min" (round $min 3) "max" (round $max 3) "roles" $roles | toJson }}
{{- end }}
