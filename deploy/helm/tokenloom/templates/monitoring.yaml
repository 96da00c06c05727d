{{- range include "tokenloom.models" . | fromJsonArray }}
{{- if .Values.monitoring.enabled }}
{{- $ours := printf "namespace=%q, service=\"%s-headless\"" .Release.Namespace .name }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "tokenloom.metadata" (list . .Values.monitoring) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tokenloom.pods" . | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    - port: metrics
      interval: 15s
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "tokenloom.metadata" (list . .Values.monitoring) | nindent 2 }}
spec:
  groups:
    - name: {{ .name }}
      rules:
        - alert: TokenloomDown
          expr: absent(tokenloom_ready{ {{- $ours }}} == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No replica of {{ .name }} is ready.
        - alert: TokenloomShardsRestarting
          expr: increase(tokenloom_shard_restarts_total{ {{- $ours }}}[15m]) > 2
          labels: {severity: warning}
          annotations:
            summary: The shards of a replica of {{ .name }} keep restarting.
        - alert: TokenloomFailing
          expr: >-
            sum by (namespace) (rate(tokenloom_requests_total{ {{- $ours }}, outcome=~"error|unavailable"}[5m]))
            / sum by (namespace) (rate(tokenloom_requests_total{ {{- $ours }}}[5m])) > 0.01
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of the requests to {{ .name }} fail.
        - alert: TokenloomOverloaded
          expr: >-
            sum by (namespace) (rate(tokenloom_requests_total{ {{- $ours }}, outcome="overloaded"}[5m]))
            / sum by (namespace) (rate(tokenloom_requests_total{ {{- $ours }}}[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of the requests to {{ .name }} are refused for lack of room.
        - alert: TokenloomPreempting
          expr: rate(vllm:num_preemptions_total{ {{- $ours }}}[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A replica of {{ .name }} has too small a KV pool for its requests.
{{- end }}
{{- end }}
