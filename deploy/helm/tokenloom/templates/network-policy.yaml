{{- range include "tokenloom.models" . | fromJsonArray }}
{{- if .Values.networkPolicy.enabled }}
{{- $values := .Values }}
---
# Closes every port of every pod, but for what the rules open. The kubelet's probes always pass.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tokenloom.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.pods" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- if gt (int .Values.hosts) 1 }}
  # Shards talk on the master port and on ephemeral ones, and gloo and NCCL do not authenticate.
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tokenloom.pods" . | nindent 14 }}
  {{- end }}
{{- /* A rule with no peers would admit everyone. */}}
{{- if or .Values.networkPolicy.clients .Values.networkPolicy.scrapers .Values.networkPolicy.pickers }}
---
# Not for workers, where 50051 may be one of the ephemeral ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tokenloom.metadata" (list . (dict "name" (print .name "-callers"))) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.servers" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: 50051
        - port: 3000
        {{- range $values.service.extraPorts }}
        - {port: {{ .targetPort | default .port | toJson }}, protocol: {{ .protocol | default "TCP" | toJson }}}
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 9000}]
    {{- end }}
    {{- with .Values.networkPolicy.pickers }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: 3000
        - port: 9000
        {{- if and $values.cacheEvents.enabled (not $values.cacheEvents.subscriber) }}
        - port: 5557
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
