{{/*
What the values are laid over. values.yaml is not enough, for two reasons:

- `helm upgrade --reuse-values` ignores a new chart's values.yaml. A value that is added to the chart, and whose default
  is not empty, therefore goes here too.
- A security context must keep the fields that the values leave out, and lose those that they set to null.
*/}}
{{- define "tokenloom.defaults" -}}
strategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
disruptionBudget: {enabled: true, maxUnavailable: 1}
serviceAccount: {create: false, automountToken: false}
service: {grpcPort: 50051, httpPort: 3000}
ingress: {enabled: false, paths: [/], port: http}
httpRoute: {enabled: false, timeout: 0s}
grpcRoute: {enabled: false}
inferencePool: {enabled: false, pickerPort: 9002, failureMode: FailOpen}
cacheEvents: {enabled: false}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
