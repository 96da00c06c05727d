{{/* The first thing that is wrong with one model's values, or nothing. The schema sees each value alone, and unmerged. */}}
{{- define "tokenloom.problem" -}}
{{- $values := .Values -}}
{{- $grouped := gt (int $values.hosts) 1 -}}
{{- /* The longest name leaves room for "-headless", or for the suffixes of a LeaderWorkerSet's labels. */ -}}
{{- $longest := ternary 40 54 $grouped -}}
{{- $recreate := eq $values.strategy.type "Recreate" -}}
{{- $rolling := $values.strategy.rollingUpdate -}}
{{- $events := $values.cacheEvents -}}
{{- $flag := "" -}}
{{- range $values.args -}}
  {{- $flag = $flag | default (regexFind "^(-p$|--(port|grpc-port|probe-port|prometheus-port|num-shard|model-id|revision)(=|$))" .) -}}
{{- end -}}
{{- $taken := pick (default dict $values.extraPodSpec)
  "enableServiceLinks" "automountServiceAccountToken" "serviceAccountName" "terminationGracePeriodSeconds" "securityContext"
  "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName"
  "topologySpreadConstraints" "initContainers" "containers" "volumes"
-}}

{{- if not ($values.model).id -}}
  model.id is required
{{- else if and $values.model.revision (contains "://" $values.model.id) -}}
  model.revision is for a Hub model, and model.id is a URL
{{- else if not $values.image.repository -}}
  image.repository is required
{{- else if regexMatch "[:@][^/]*$" $values.image.repository -}}
  image.repository must have no tag or digest; give those as image.tag and image.digest
{{- else if and $values.image.digest (contains "@" (toString $values.image.tag)) -}}
  image.tag has a digest too; remove it, or image.digest
{{- else if gt (len .name) $longest -}}
  {{ .name }} is longer than {{ $longest }} characters; choose a shorter release name, or set fullnameOverride
{{- else if $flag -}}
  the chart sets {{ trimSuffix "=" $flag }}; remove it from args
{{- else if $taken -}}
  the chart sets {{ keys $taken | sortAlpha | join " and " }} from other values; remove that from extraPodSpec
{{- else if and $grouped (not $values.secrets.cluster) -}}
  more than one host needs secrets.cluster
{{- else if and $grouped (eq (toString $values.shardsPerHost) "auto") -}}
  more than one host needs a number for shardsPerHost
{{- else if and $grouped $recreate -}}
  a LeaderWorkerSet has no Recreate; set strategy.rollingUpdate to {maxSurge: 0, maxUnavailable: 1}
{{- else if and (not $recreate) (regexMatch "^(0+%? ?){2}$" (print $rolling.maxSurge " " $rolling.maxUnavailable)) -}}
  an upgrade could never start; raise strategy.rollingUpdate.maxUnavailable or maxSurge above 0
{{- else if and $values.secrets.clientCa (not $values.secrets.tls) -}}
  secrets.clientCa needs secrets.tls
{{- else if and $values.autoscaling.enabled (gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas)) -}}
  autoscaling.minReplicas is above autoscaling.maxReplicas
{{- else if and $values.serviceAccount.annotations (not $values.serviceAccount.create) -}}
  serviceAccount.annotations needs serviceAccount.create
{{- else if and (or $values.service.grpcNodePort $values.service.httpNodePort) (not (has $values.service.type (list "NodePort" "LoadBalancer"))) -}}
  a node port needs service.type NodePort or LoadBalancer
{{- else if and $values.httpRoute.enabled (not $values.httpRoute.parentRefs) -}}
  httpRoute.parentRefs must name a Gateway
{{- else if and $values.grpcRoute.enabled (not $values.grpcRoute.parentRefs) -}}
  grpcRoute.parentRefs must name a Gateway
{{- else if and $values.inferencePool.enabled (not $values.inferencePool.pickerName) -}}
  inferencePool.pickerName must name the Service of an endpoint picker
{{- else if and $events.enabled (not $events.plainTokens) (not $values.secrets.cacheEvents) -}}
  cacheEvents needs secrets.cacheEvents, without which llm-d can match no prompt
{{- else if and $events.enabled $events.plainTokens $values.secrets.cacheEvents -}}
  cacheEvents.plainTokens would publish what secrets.cacheEvents hides; remove one of them
{{- else if and $events.enabled (not $events.subscriber) $values.networkPolicy.enabled (not $values.networkPolicy.pickers) -}}
  nobody could read the cache events; name llm-d's pods in networkPolicy.pickers
{{- end -}}
{{- end }}

{{/* What no two models may share, as a JSON list. A proxy would send all such calls to one of them, and say nothing. */}}
{{- define "tokenloom.claims" -}}
{{- $claims := list -}}
{{- $ingress := .Values.ingress -}}
{{- if $ingress.enabled -}}
  {{- range $host := $ingress.hosts | default (list "") -}}
    {{- range $ingress.paths -}}
      {{- $claims = append $claims (printf "ingress.paths %s%s of the class %q" $host . (default "" $ingress.className)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $key, $route := pick .Values "httpRoute" "grpcRoute" -}}
  {{- if $route.enabled -}}
    {{- range $parent := $route.parentRefs -}}
      {{- range $host := $route.hostnames | default (list "any host") -}}
        {{- range $route.matches | default (list dict) -}}
          {{- $match := deepCopy . -}}
          {{- if eq $key "httpRoute" }}{{ $match = merge $match (dict "path" (dict "type" "PathPrefix" "value" "/")) }}{{ end -}}
          {{- $claims = append $claims (printf "%s.matches %s for %s on %s" $key (toJson $match) $host (toJson $parent)) -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if .Values.inferencePool.enabled -}}
  {{- $claims = append $claims (printf "inferencePool.pickerName %s" .Values.inferencePool.pickerName) -}}
{{- end -}}
{{- range pick .Values.service "grpcNodePort" "httpNodePort" | values | compact -}}
  {{- $claims = append $claims (printf "the node port %v" .) -}}
{{- end -}}
{{- toJson $claims -}}
{{- end }}
