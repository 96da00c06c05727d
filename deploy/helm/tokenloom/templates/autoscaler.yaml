{{- if .Values.autoscaling.enabled }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "tokenloom.name" . }}
  labels: {{- include "tokenloom.labels" . | nindent 4 }}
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
