{{/* A pod template. Takes a `model`, and `server`, which is false for a worker. */}}
{{- define "tokenloom.pod" -}}
{{- $values := .model.Values -}}
{{- $secrets := $values.secrets -}}

{{- $env := dict
  "MODEL_ID" $values.model.id
  "HF_HOME" "/data"
  "JSON_OUTPUT" "true"
  "TOKENLOOM_DRAIN_DELAY" (toString $values.shutdown.drainDelaySeconds)
  "GRACEFUL_TERMINATION_TIMEOUT" (toString $values.shutdown.gracePeriodSeconds)
  "GRPC_PORT" "50051"
  "PORT" "3000"
  "TOKENLOOM_PROBE_PORT" "8081"
  "PROMETHEUS_PORT" "9000"
-}}
{{- if ne (toString $values.shardsPerHost) "auto" -}}
  {{- $_ := set $env "NUM_SHARD" (mul $values.hosts $values.shardsPerHost | toString) -}}
{{- end -}}
{{- with $values.model.revision }}{{ $_ := set $env "REVISION" . }}{{ end -}}

{{- /* Variables that the kubelet looks up, each with its valueFrom. */ -}}
{{- $sources := dict -}}
{{- with $secrets.hfToken }}{{ $_ := set $sources "HF_TOKEN" (dict "secretKeyRef" (dict "name" . "key" "token")) }}{{ end -}}
{{- if gt (int $values.hosts) 1 -}}
  {{- $_ := set $sources "TOKENLOOM_CLUSTER_SECRET" (dict "secretKeyRef" (dict "name" $secrets.cluster "key" "secret")) -}}
{{- end -}}

{{- /* Variables in which the kubelet expands those before them. */ -}}
{{- $expanded := dict -}}
{{- $events := and .server $values.cacheEvents.enabled -}}
{{- if $events -}}
  {{- $_ := set $env "TOKENLOOM_KV_EVENTS_ENDPOINT" ($values.cacheEvents.subscriber | default "tcp://*:5557") -}}
  {{- if $values.cacheEvents.plainTokens -}}
    {{- $_ := set $env "TOKENLOOM_KV_EVENTS_PLAIN_TOKENS" "true" -}}
  {{- else -}}
    {{- $_ := set $sources "TOKENLOOM_KV_EVENTS_SECRET" (dict "secretKeyRef" (dict "name" $secrets.cacheEvents "key" "secret")) -}}
  {{- end -}}
  {{- /* llm-d knows a replica by its address in the pool. */ -}}
  {{- $_ := set $sources "KV_EVENTS_POD_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) -}}
  {{- $_ := set $expanded "TOKENLOOM_KV_EVENTS_REPLICA" (print "$(KV_EVENTS_POD_IP):" $env.PORT) -}}
{{- end -}}

{{- /* For each Secret that is mounted, its keys and the variables that name their files. */ -}}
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
  {{- if or (hasKey $env $name) (hasKey $sources $name) (hasKey $expanded $name) -}}
    {{- fail (printf "%sthe chart sets %s; remove it from env" $.model.where $name) -}}
  {{- else if kindIs "map" $value -}}
    {{- $_ := set $sources $name $value.valueFrom -}}
  {{- else -}}
    {{- $_ := set $env $name $value -}}
  {{- end -}}
{{- end -}}

{{- $peers := include "tokenloom.pods" .model | fromYaml -}}
{{- $_ := set $peers "app.kubernetes.io/component" (ternary "server" "worker" .server) -}}
{{- $labels := deepCopy $peers -}}
{{- /* Tells an inference gateway to read the metrics by vLLM's names. */ -}}
{{- if .server }}{{ $_ := set $labels "llm-d.ai/engine-type" "vllm" }}{{ end -}}
{{- $container := dict "model" .model "env" $env "sources" $sources "expanded" $expanded -}}

metadata:
  labels: {{- merge $labels (default dict $values.podLabels) (default dict $values.commonLabels) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # A Service named "grpc" would otherwise set GRPC_PORT.
  enableServiceLinks: false
  automountServiceAccountToken: {{ $values.serviceAccount.automountToken }}
  {{- with include "tokenloom.serviceAccount" .model }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  # With time for the shards to end.
  terminationGracePeriodSeconds: {{ add $values.shutdown.drainDelaySeconds $values.shutdown.gracePeriodSeconds 15 }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- include "tokenloom.copy" (list $values "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName") | nindent 2 }}
  {{- with $values.topologySpreadConstraints }}
  topologySpreadConstraints: {{- include "tokenloom.withDefault" (list . "labelSelector" (dict "matchLabels" $peers)) | nindent 4 }}
  {{- end }}
  {{- with $values.extraPodSpec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  initContainers:
    {{- /* These go first, since the download may need what they prepare. */}}
    {{- with $values.initContainers }}
    {{- include "tokenloom.withDefault" (list . "securityContext" $values.securityContext) | nindent 4 }}
    {{- end }}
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
        {{- if and $events (not $values.cacheEvents.subscriber) }}
        - {name: cache-events, containerPort: 5557}
        {{- end }}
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
    {{- with $values.sidecars }}
    {{- include "tokenloom.withDefault" (list . "securityContext" $values.securityContext) | nindent 4 }}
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
{{- $values := .model.Values -}}
{{- $image := $values.image -}}
{{- $tag := $image.tag | default (empty $image.digest | ternary .model.AppVersion "") -}}
image: {{ list (list $image.repository $tag | compact | join ":") $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
env:
  {{- range $name, $value := .env }}
  - name: {{ quote $name }}
    value: {{ include "tokenloom.text" $value }}
  {{- end }}
  {{- range $name, $source := .sources }}
  - name: {{ quote $name }}
    valueFrom: {{ toJson $source }}
  {{- end }}
  {{- range $name, $value := .expanded }}
  - name: {{ quote $name }}
    value: {{ quote $value }}
  {{- end }}
{{- include "tokenloom.copy" (list $values "envFrom") | nindent 0 }}
resources: {{- toYaml $values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
volumeMounts:
  {{- with $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  - {name: cache, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Takes a list of maps, a key and a value, and writes the list with that value in each map that lacks the key. */}}
{{- define "tokenloom.withDefault" -}}
{{- $key := index . 1 -}}
{{- $items := deepCopy (first .) -}}
{{- range $items }}{{ if not (hasKey . $key) }}{{ $_ := set . $key (last $) }}{{ end }}{{ end -}}
{{- toYaml $items -}}
{{- end }}
