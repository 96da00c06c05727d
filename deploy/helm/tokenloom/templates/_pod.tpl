{{/* A pod template. Takes the chart's context as `root`, and `server`, which is false for a worker. */}}
{{- define "tokenloom.pod" -}}
{{- $values := .root.Values -}}
{{- $secrets := $values.secrets -}}

{{- $env := dict
  "MODEL_ID" $values.model.id
  "HF_HOME" "/data"
  "JSON_OUTPUT" "true"
  "NUM_SHARD" (mul $values.hosts $values.shardsPerHost | toString)
  "TOKENLOOM_DRAIN_DELAY" (toString $values.shutdown.drainDelaySeconds)
  "GRACEFUL_TERMINATION_TIMEOUT" (toString $values.shutdown.gracePeriodSeconds)
  "GRPC_PORT" "50051"
  "PORT" "3000"
  "TOKENLOOM_PROBE_PORT" "8081"
  "PROMETHEUS_PORT" "9000"
-}}
{{- with $values.model.revision }}{{ $_ := set $env "REVISION" . }}{{ end -}}

{{- /* Variables that come from Secrets. */ -}}
{{- $secretEnv := dict -}}
{{- with $secrets.hfToken }}{{ $_ := set $secretEnv "HF_TOKEN" (dict "name" . "key" "token") }}{{ end -}}
{{- if gt (int $values.hosts) 1 -}}
  {{- $name := required "more than one host needs secrets.cluster" $secrets.cluster -}}
  {{- $_ := set $secretEnv "TOKENLOOM_CLUSTER_SECRET" (dict "name" $name "key" "secret") -}}
{{- end -}}

{{- /* For each Secret that is mounted, its keys and the variables that name their files. */ -}}
{{- if and $secrets.clientCa (not $secrets.tls) }}{{ fail "secrets.clientCa needs secrets.tls" }}{{ end -}}
{{- $mounted := dict -}}
{{- range $secret, $files := dict
  "apiKeys" (dict "keys" "TOKENLOOM_API_KEYS_FILE")
  "adminKey" (dict "key" "TOKENLOOM_ADMIN_KEY_FILE")
  "tls" (dict "tls.crt" "TOKENLOOM_TLS_CERT" "tls.key" "TOKENLOOM_TLS_KEY")
  "clientCa" (dict "ca.crt" "TOKENLOOM_TLS_CLIENT_CA")
-}}
  {{- if and $.server (get $secrets $secret) -}}
    {{- $_ := set $mounted $secret $files -}}
    {{- range $key, $variable := $files -}}
      {{- $_ := set $env $variable (printf "/secrets/%s/%s" (kebabcase $secret) $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- range $name, $value := $values.env -}}
  {{- if or (hasKey $env $name) (hasKey $secretEnv $name) -}}
    {{- fail (printf "the chart sets %s; remove it from env" $name) -}}
  {{- end -}}
  {{- $_ := set $env $name $value -}}
{{- end -}}

{{- range $values.args -}}
  {{- $flag := regexFind "^(-p$|--(port|grpc-port|probe-port|prometheus-port|num-shard|model-id|revision)(=|$))" . -}}
  {{- if $flag }}{{ fail (printf "the chart sets %s; remove it from args" (trimSuffix "=" $flag)) }}{{ end -}}
{{- end -}}
{{- if regexMatch "[:@][^/]*$" $values.image.repository -}}
  {{- fail "image.repository must have no tag or digest; give those as image.tag, such as 0.1.0@sha256:..." -}}
{{- end -}}

{{- $labels := include "tokenloom.pods" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/component" (ternary "server" "worker" .server) -}}
{{- /* Tells an inference gateway to read the metrics by vLLM's names. */ -}}
{{- if .server }}{{ $_ := set $labels "llm-d.ai/engine-type" "vllm" }}{{ end -}}
{{- $container := dict "root" .root "env" $env "secretEnv" $secretEnv -}}

metadata:
  labels: {{- merge $labels $values.podLabels | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # A Service named "grpc" would otherwise set GRPC_PORT.
  enableServiceLinks: false
  automountServiceAccountToken: false
  # With time for the shards to end.
  terminationGracePeriodSeconds: {{ add $values.shutdown.drainDelaySeconds $values.shutdown.gracePeriodSeconds 15 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
  {{- with get $values $field }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  initContainers:
    - name: download-weights
      args: [download-weights]
      {{- include "tokenloom.container" $container | nindent 6 }}
  containers:
    - name: server
      args:
        - serve
        - --hostname=0.0.0.0
        {{- range $values.args }}
        - {{ include "tokenloom.text" . }}
        {{- end }}
      {{- include "tokenloom.container" $container | nindent 6 }}
        # NCCL needs more than the default. Shards on the CPU do not use it.
        - {name: shm, mountPath: /dev/shm}
        {{- /* Whole folders: a file that is mounted by subPath never changes. */}}
        {{- range $secret, $_ := $mounted }}
        - {name: {{ kebabcase $secret }}, mountPath: /secrets/{{ kebabcase $secret }}, readOnly: true}
        {{- end }}
      {{- if .server }}
      ports:
        - {name: grpc, containerPort: {{ $env.GRPC_PORT }}}
        - {name: http, containerPort: {{ $env.PORT }}}
        - {name: probes, containerPort: {{ $env.TOKENLOOM_PROBE_PORT }}}
        - {name: metrics, containerPort: {{ $env.PROMETHEUS_PORT }}}
      # This waits only for the ports. The server bounds its own loading, with --startup-timeout.
      startupProbe:
        grpc: {port: {{ $env.TOKENLOOM_PROBE_PORT }}, service: liveness}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 450
      livenessProbe:
        grpc: {port: {{ $env.TOKENLOOM_PROBE_PORT }}, service: liveness}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        grpc: {port: {{ $env.TOKENLOOM_PROBE_PORT }}, service: readiness}
        periodSeconds: 3
        timeoutSeconds: 3
        failureThreshold: 2
      {{- end }}
  volumes:
    - name: cache
      {{- with $values.cache.claimName }}
      persistentVolumeClaim:
        claimName: {{ quote . }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 1Gi}
    {{- range $secret, $files := $mounted }}
    - name: {{ kebabcase $secret }}
      secret:
        secretName: {{ get $secrets $secret | quote }}
        defaultMode: 288  # 0440
        items:
          {{- range $key, $_ := $files }}
          - {key: {{ $key }}, path: {{ $key }}}
          {{- end }}
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* What the init container and the server share. It ends in the list of mounts, so that the server can add to it. */}}
{{- define "tokenloom.container" -}}
{{- $values := .root.Values -}}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
env:
  {{- range $name, $value := .env }}
  - name: {{ quote $name }}
    value: {{ include "tokenloom.text" $value }}
  {{- end }}
  {{- range $name, $source := .secretEnv }}
  - name: {{ $name }}
    valueFrom:
      secretKeyRef: {{ toJson $source }}
  {{- end }}
resources: {{- toYaml $values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
volumeMounts:
  {{- with $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  - {name: cache, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
{{- end }}
