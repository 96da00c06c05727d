{{- range include "tokenloom.models" . | fromJsonArray }}
{{- $service := .Values.service }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tokenloom.metadata" (list . $service) | nindent 2 }}
spec:
  selector: {{- include "tokenloom.servers" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ $service.grpcPort }}
      targetPort: grpc
      {{- if not .Values.secrets.tls }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
      {{- with $service.grpcNodePort }}
      nodePort: {{ . }}
      {{- end }}
    - name: http
      port: {{ $service.httpPort }}
      targetPort: http
      {{- with $service.httpNodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- with $service.extraPorts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- include "tokenloom.copy" (list $service
    "type" "clusterIP" "loadBalancerClass" "loadBalancerSourceRanges" "externalTrafficPolicy" "internalTrafficPolicy"
    "trafficDistribution" "sessionAffinity" "sessionAffinityConfig" "ipFamilyPolicy" "ipFamilies"
  ) | nindent 2 }}
---
# Resolves to every ready replica, for gRPC callers that balance their own calls.
apiVersion: v1
kind: Service
{{- $own := dict "name" (print .name "-headless") "labels" (dict "app.kubernetes.io/component" "headless") }}
metadata: {{- include "tokenloom.metadata" (list . $own) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "tokenloom.servers" . | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      {{- if not .Values.secrets.tls }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    - name: http
      port: 3000
      targetPort: http
    - name: metrics
      port: 9000
      targetPort: metrics
{{- end }}
