{{- $name := print (include "crossfeed.name" .) "-redis" }}
{{- $redis := .Values.faultTolerance.redis }}
{{- if and .Values.faultTolerance.enabled (not $redis.address) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "redis") | nindent 4 }}
spec:
  selector: {{- include "crossfeed.selector" (list $ "redis") | nindent 4 }}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "redis") | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossfeed.selector" (list $ "redis") | nindent 8 }}
    spec:
      {{- include "crossfeed.controlPod" (list $ .Values.head) | nindent 6 }}
      {{- include "crossfeed.noApiAccess" . | nindent 6 }}
      containers:
        - name: redis
          {{- include "crossfeed.container" (list $ $redis.image) | nindent 10 }}
          command: [redis-server]
          args: [--dir, /run/redis, --appendonly, "yes", --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "crossfeed.secret" . | quote }}, key: redis-password}}
          ports: [{name: redis, containerPort: 6379}]
          {{- include "crossfeed.portProbes" (list $ 6379) | nindent 10 }}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
          volumeMounts: [{name: data, mountPath: /run/redis}]
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $redis.size }}}}
        {{- with $redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
