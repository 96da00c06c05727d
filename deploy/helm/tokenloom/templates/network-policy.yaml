{{- if .Values.networkPolicy.enabled }}
# Closes every port of every pod, but for what the rules open. The kubelet's probes always pass.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenloom.name" . }}
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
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
{{- if or .Values.networkPolicy.clients .Values.networkPolicy.scrapers }}
---
# Not for workers, where 50051 may be one of the ephemeral ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenloom.name" . }}-callers
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.servers" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 50051}, {port: 3000}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 9000}]
    {{- end }}
{{- end }}
{{- end }}
