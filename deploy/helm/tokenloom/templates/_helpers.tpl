{{/* A LeaderWorkerSet makes a Service of its own name, by which workers find a leader that is not ready. */}}
{{- define "tokenloom.workload" -}}
{{- if gt (int .Values.hosts) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
name: {{ .name }}-group
{{- else -}}
apiVersion: apps/v1
kind: Deployment
name: {{ .name }}
{{- end -}}
{{- end }}

{{/* Selects all of a model's pods. */}}
{{- define "tokenloom.pods" -}}
app.kubernetes.io/name: {{ quote .app }}
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Selects the pods that take calls, which workers do not. */}}
{{- define "tokenloom.servers" -}}
{{ include "tokenloom.pods" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* A resource's metadata. Takes a model, and a map that may have a `name`, `labels` and `annotations`. */}}
{{- define "tokenloom.metadata" -}}
{{- $model := first . -}}
{{- $own := last . -}}
{{- $labels := include "tokenloom.pods" $model | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $model.Release.Service -}}
{{- $_ := set $labels "app.kubernetes.io/version" $model.AppVersion -}}
name: {{ $own.name | default $model.name | quote }}
labels: {{- merge $labels (default dict $own.labels) (default dict $model.Values.commonLabels) | toYaml | nindent 2 }}
{{- with merge dict (default dict $own.annotations) (default dict $model.Values.commonAnnotations) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes a map and the names of fields, and writes those that are not empty. */}}
{{- define "tokenloom.copy" -}}
{{- $source := first . -}}
{{- $fields := dict -}}
{{- range $field := rest . }}{{ with get $source $field }}{{ $_ := set $fields $field . }}{{ end }}{{ end -}}
{{- with $fields }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/* The kubelet expands $(NAME) in arguments and variables, and reads $$ as $. */}}
{{- define "tokenloom.text" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{- define "tokenloom.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary .name "" .Values.serviceAccount.create) }}
{{- end }}
