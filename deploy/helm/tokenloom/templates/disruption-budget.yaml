apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tokenloom.name" . }}
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
spec:
  # Workers count too: evicting one pauses its replica.
  selector:
    matchLabels: {{- include "tokenloom.pods" . | nindent 6 }}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
