{{- range include "tokenloom.models" . | fromJsonArray }}
{{- $workload := include "tokenloom.workload" . | fromYaml }}
{{- $server := include "tokenloom.pod" (dict "model" . "server" true) }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata: {{- include "tokenloom.metadata" (list . (dict "name" $workload.name)) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if eq $workload.kind "Deployment" }}
  selector:
    matchLabels: {{- include "tokenloom.servers" . | nindent 6 }}
  strategy:
    type: {{ .Values.strategy.type }}
    {{- if eq .Values.strategy.type "RollingUpdate" }}
    rollingUpdate: {{ toJson .Values.strategy.rollingUpdate }}
    {{- end }}
  # A download may take longer than the default ten minutes.
  progressDeadlineSeconds: 3600
  template: {{- $server | nindent 4 }}
  {{- else }}
  # The leader is not ready until its workers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .Values.strategy.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ .Values.hosts }}
    # Workers rejoin by themselves. The default would end the leader, and its streams, with a worker.
    restartPolicy: None
    leaderTemplate: {{- $server | nindent 6 }}
    workerTemplate: {{- include "tokenloom.pod" (dict "model" . "server" false) | nindent 6 }}
  {{- end }}
{{- end }}
