{{- range include "tokenloom.models" . | fromJsonArray }}
{{- $pool := .Values.inferencePool }}
{{- if $pool.enabled }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "tokenloom.metadata" (list . $pool) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tokenloom.servers" . | nindent 6 }}
  # The picker counts each port as a replica, and reads the metrics from it too.
  targetPorts:
    - number: 3000
  endpointPickerRef:
    name: {{ quote $pool.pickerName }}
    port: {number: {{ $pool.pickerPort }}}
    # Any replica gives the same reply, so losing the picker need only cost speed.
    failureMode: {{ $pool.failureMode }}
{{- end }}

{{- $route := .Values.httpRoute }}
{{- if $route.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "tokenloom.metadata" (list . $route) | nindent 2 }}
spec:
  {{- include "tokenloom.copy" (list $route "parentRefs" "hostnames") | nindent 2 }}
  rules:
    - backendRefs:
        - name: {{ quote .name }}
          {{- if $pool.enabled }}
          group: inference.networking.k8s.io
          kind: InferencePool
          {{- else }}
          port: {{ .Values.service.httpPort }}
          {{- end }}
      {{- with $route.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
      {{- include "tokenloom.copy" (list $route "matches" "filters") | nindent 6 }}
{{- end }}

{{- $route = .Values.grpcRoute }}
{{- if $route.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {{- include "tokenloom.metadata" (list . $route) | nindent 2 }}
spec:
  {{- include "tokenloom.copy" (list $route "parentRefs" "hostnames") | nindent 2 }}
  rules:
    - backendRefs:
        - name: {{ quote .name }}
          port: {{ .Values.service.grpcPort }}
      {{- if not $route.matches }}
      # Every service but Admin.
      matches:
        - method: {service: tokenloom.v1.TextGeneration}
        - method: {service: tokenloom.v1.TextEncoding}
        - method: {service: inference.GRPCInferenceService}
        - method: {service: grpc.health.v1.Health}
        - method: {service: grpc.reflection.v1alpha.ServerReflection}
      {{- end }}
      {{- include "tokenloom.copy" (list $route "matches" "filters") | nindent 6 }}
{{- end }}
{{- end }}
