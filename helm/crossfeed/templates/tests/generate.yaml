{{- $mutual := .Values.tls.clientCaSecret }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "crossfeed.name" . }}-test
  labels: {{- include "crossfeed.labels" (list $ "test") | nindent 4 }}
  annotations: {helm.sh/hook: test}
spec:
  {{- include "crossfeed.pod" (list $ .Values.router) | nindent 2 }}
  {{- include "crossfeed.noApiAccess" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "crossfeed.container" (list $ (include "crossfeed.routerImage" .)) | nindent 6 }}
      {{- if $mutual }}
      # The chart has no client certificate, so it can only ask whether a request would succeed.
      command: [python3, -c, "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=30).read())"]
      args: ["https://{{ include "crossfeed.host" . }}:{{ .Values.service.httpPort }}/readyz"]
      {{- else }}
      command: [crossfeed, generate]
      args:
        - The capital of France is
        - --max-tokens=8
        - --stats
        - --address={{ include "crossfeed.host" . }}:{{ .Values.service.grpcPort }}
        {{- if .Values.auth.apiKeys }}
        - --api-key-file=/run/crossfeed/keys/api-keys
        {{- end }}
        {{- if .Values.tls.enabled }}
        - --tls-ca=/run/crossfeed/tls/ca.crt
        {{- end }}
      {{- end }}
      env:
        {{- include "crossfeed.noGpuEnv" . | nindent 8 }}
        {{- if $mutual }}
        - {name: SSL_CERT_FILE, value: /run/crossfeed/tls/ca.crt}
        {{- end }}
      resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 512Mi}}
      volumeMounts:
        {{- if .Values.auth.apiKeys }}
        - {name: keys, mountPath: /run/crossfeed/keys, readOnly: true}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, mountPath: /run/crossfeed/tls, readOnly: true}
        {{- end }}
  volumes:
    {{- if .Values.auth.apiKeys }}
    - {name: keys, secret: {secretName: {{ include "crossfeed.secret" . | quote }}, items: [{key: api-keys, path: api-keys}]}}
    {{- end }}
    {{- if .Values.tls.enabled }}
    - {name: tls, secret: {secretName: {{ include "crossfeed.tlsSecret" . | quote }}, items: [{key: ca.crt, path: ca.crt}]}}
    {{- end }}
