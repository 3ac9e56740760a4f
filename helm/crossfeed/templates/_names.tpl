{{- define "crossfeed.name" -}}
{{ include "crossfeed.nameOf" .Release.Name }}
{{- end }}

{{- define "crossfeed.nameOf" -}}
{{ contains "crossfeed" . | ternary . (print . "-crossfeed") }}
{{- end }}

{{/* Takes (list RELEASE_NAME IMAGE). */}}
{{- define "crossfeed.stackName" -}}
{{ include "crossfeed.nameOf" (first .) }}-{{ sha256sum (last .) | trunc 6 }}
{{- end }}

{{- define "crossfeed.secret" -}}
{{ .Values.auth.existingSecret | default (include "crossfeed.name" .) }}
{{- end }}

{{- define "crossfeed.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "crossfeed.name" .) "-tls") }}
{{- end }}

{{- define "crossfeed.host" -}}
{{ include "crossfeed.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* A number in a values file, or from --reuse-values, is a float, which would print as 2.0270101e+07. */}}
{{- define "crossfeed.tag" -}}
{{ kindIs "float64" . | ternary (int64 .) . }}
{{- end }}

{{- define "crossfeed.image" -}}
{{ .Values.image.repository }}:{{ include "crossfeed.tag" .Values.image.tag }}
{{- end }}

{{/* For pods that need neither Ray nor torch. */}}
{{- define "crossfeed.routerImage" -}}
{{ .Values.image.routerRepository | default .Values.image.repository }}:{{ include "crossfeed.tag" .Values.image.tag }}
{{- end }}

{{/*
A stack is all that must run one image: a RayCluster, its controller and its routers. It is named after the
image, so that two can stand side by side. Returns JSON: {"stacks": [the current one, perhaps the old one]}.
*/}}
{{- define "crossfeed.stacks" -}}
{{- $stacks := list (dict "image" (include "crossfeed.image" .) "routerImage" (include "crossfeed.routerImage" .) "routers" true) }}
{{- with .Values.blueGreen }}
{{- if .oldImage.tag }}
{{- $image := printf "%s:%s" (.oldImage.repository | default $.Values.image.repository) (include "crossfeed.tag" .oldImage.tag) }}
{{- $small := .oldImage.routerRepository | default $.Values.image.routerRepository }}
{{- $routerImage := empty $small | ternary $image (printf "%s:%s" $small (include "crossfeed.tag" .oldImage.tag)) }}
{{- $stacks = append $stacks (dict "image" $image "routerImage" $routerImage "routers" .oldRouters) }}
{{- end }}
{{- end }}
{{- range $stacks }}
{{- $_ := set . "name" (include "crossfeed.stackName" (list $.Release.Name .image)) }}
{{- end }}
{{- dict "stacks" $stacks | toJson }}
{{- end }}

{{/* These two take (list ROOT [COMPONENT [STACK]]). */}}
{{- define "crossfeed.selector" -}}
app.kubernetes.io/name: crossfeed
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- if gt (len .) 1 }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}
{{- if gt (len .) 2 }}
crossfeed/stack: {{ (index . 2).name }}
{{- end }}
{{- end }}

{{- define "crossfeed.labels" -}}
{{ include "crossfeed.selector" . }}
{{- with first . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}
{{- end }}
