{{- $workload := include "tokenloom.workload" . | fromYaml -}}
{{- $server := include "tokenloom.pod" (dict "root" . "server" true) -}}
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  name: {{ $workload.name }}
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if eq $workload.kind "Deployment" }}
  selector:
    matchLabels: {{- include "tokenloom.servers" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # A download may take longer than the default ten minutes.
  progressDeadlineSeconds: 3600
  template: {{- $server | nindent 4 }}
  {{- else }}
  # The leader is not ready until its workers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 0, maxSurge: 1}
  leaderWorkerTemplate:
    size: {{ .Values.hosts }}
    # Workers rejoin by themselves. The default would end the leader, and its streams, with a worker.
    restartPolicy: None
    leaderTemplate: {{- $server | nindent 6 }}
    workerTemplate: {{- include "tokenloom.pod" (dict "root" . "server" false) | nindent 6 }}
  {{- end }}
