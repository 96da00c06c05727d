{{/*
The release's models, as a JSON list. Every other template runs once for each, and has these as its context:

  Values      the top-level values, with the model's entry of `models` laid over them
  name        the name of the model's resources
  app         its label app.kubernetes.io/name, which keeps its pods out of the other models' selectors
  where       what a message puts before the name of a value, such as "models.chat: "
  Release, AppVersion
*/}}
{{- define "tokenloom.models" -}}
{{- $app := .Values.nameOverride | default .Chart.Name -}}
{{- $name := contains $app .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $app) -}}
{{- $name = .Values.fullnameOverride | default $name -}}

{{- $top := include "tokenloom.defaults" . | fromYaml -}}
{{- include "tokenloom.overlay" (list $top (omit .Values "models" "extraObjects" "global")) -}}

{{- $entries := dict -}}
{{- range $key, $own := .Values.models -}}
  {{- if not (kindIs "invalid" $own) }}{{ $_ := set $entries $key $own }}{{ end -}}
{{- end -}}

{{- $models := list -}}
{{- if or (.Values.model).id (not $entries) -}}
  {{- $models = list (dict "Values" $top "name" $name "app" $app "where" "") -}}
{{- else if (.Values.model).revision -}}
  {{- fail "model.revision needs model.id; each entry of models has a model.revision of its own" -}}
{{- end -}}
{{- range $key, $own := $entries -}}
  {{- if regexMatch "(^|-)(headless|group|callers)$" $key -}}
    {{- fail (printf "models.%s: the chart uses that ending for its own resources; choose another name" $key) -}}
  {{- end -}}
  {{- /* A revision belongs to one model, and a digest to one image. */ -}}
  {{- $values := set (deepCopy $top) "model" dict -}}
  {{- if or ($own.image).repository ($own.image).tag }}{{ $_ := unset $values.image "digest" }}{{ end -}}
  {{- include "tokenloom.overlay" (list $values $own) -}}
  {{- $model := dict "name" (printf "%s-%s" $name $key) "app" (printf "%s-%s" $app $key) "where" (printf "models.%s: " $key) -}}
  {{- $models = append $models (set $model "Values" $values) -}}
{{- end -}}

{{- range $model := $models -}}
  {{- with include "tokenloom.problem" . }}{{ fail (print $model.where .) }}{{ end -}}
  {{- $_ := set . "Release" (pick $.Release "Name" "Namespace" "Service") -}}
  {{- $_ := set . "AppVersion" $.Chart.AppVersion -}}
{{- end -}}
{{- toJson $models -}}
{{- end }}

{{/*
Takes two maps, and changes the first as Helm would for a second values file: maps are merged, null removes a key, and
anything else replaces it. Sprig's merge functions remove nothing.
*/}}
{{- define "tokenloom.overlay" -}}
{{- $under := first . -}}
{{- range $key, $value := last . -}}
  {{- if kindIs "invalid" $value -}}
    {{- $_ := unset $under $key -}}
  {{- /* A variable has one source, so two are never merged. */ -}}
  {{- else if and (kindIs "map" $value) (ne $key "valueFrom") -}}
    {{- if not (kindIs "map" (get $under $key)) }}{{ $_ := set $under $key dict }}{{ end -}}
    {{- include "tokenloom.overlay" (list (get $under $key) $value) -}}
  {{- else -}}
    {{- $_ := set $under $key $value -}}
  {{- end -}}
{{- end -}}
{{- end }}
