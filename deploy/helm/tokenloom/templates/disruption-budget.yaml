{{- range include "tokenloom.models" . | fromJsonArray }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tokenloom.metadata" (list . dict) | nindent 2 }}
spec:
  # Workers count too: evicting one pauses its replica.
  selector:
    matchLabels: {{- include "tokenloom.pods" . | nindent 6 }}
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
{{- end }}
