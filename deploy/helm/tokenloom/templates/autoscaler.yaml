{{- range include "tokenloom.models" . | fromJsonArray }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tokenloom.metadata" (list . dict) | nindent 2 }}
spec:
  scaleTargetRef: {{- include "tokenloom.workload" . | nindent 4 }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: tgi_queue_size
        target:
          type: AverageValue
          averageValue: {{ quote .Values.autoscaling.targetQueueLength }}
  behavior:
    # An empty queue does not mean an idle replica, so replicas leave one at a time.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
