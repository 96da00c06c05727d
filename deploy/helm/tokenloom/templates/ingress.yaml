{{- range $model := include "tokenloom.models" . | fromJsonArray }}
{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "tokenloom.metadata" (list . $ingress) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- include "tokenloom.copy" (list $ingress "tls") | nindent 2 }}
  rules:
    {{- range $host := $ingress.hosts | default (list "") }}
    - http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ toJson . }}
            pathType: Prefix
            backend:
              service:
                name: {{ quote $model.name }}
                port: {name: {{ quote $ingress.port }}}
          {{- end }}
      {{- with $host }}
      host: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
