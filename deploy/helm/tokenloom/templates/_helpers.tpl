{{/* The longest name leaves room for "-headless", or for the suffixes of a LeaderWorkerSet's labels. */}}
{{- define "tokenloom.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $longest := gt (int .Values.hosts) 1 | ternary 40 54 -}}
{{- if gt (len $name) $longest -}}
{{- fail (printf "%s is longer than %d characters; choose a shorter release name" $name $longest) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* A LeaderWorkerSet makes a Service of its own name, by which workers find a leader that is not ready. */}}
{{- define "tokenloom.workload" -}}
{{- if gt (int .Values.hosts) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
name: {{ include "tokenloom.name" . }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ include "tokenloom.name" . }}
{{- end -}}
{{- end }}

{{/* Selects all of the release's pods. */}}
{{- define "tokenloom.pods" -}}
app.kubernetes.io/name: {{ quote .Chart.Name }}
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Selects the pods that take calls, which workers do not. */}}
{{- define "tokenloom.servers" -}}
{{ include "tokenloom.pods" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "tokenloom.labels" -}}
{{ include "tokenloom.pods" . }}
app.kubernetes.io/managed-by: {{ quote .Release.Service }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
{{- end }}

{{/* The kubelet expands $(NAME) in arguments and variables, and reads $$ as $. */}}
{{- define "tokenloom.text" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{- define "tokenloom.publicPorts" -}}
- name: grpc
  port: 50051
  targetPort: grpc
  {{- if not .Values.secrets.tls }}
  appProtocol: kubernetes.io/h2c
  {{- end }}
- name: http
  port: 3000
  targetPort: http
{{- end }}
