{{- /* Renders nothing. It refuses models that would take each other's calls. */ -}}
{{- $owners := dict -}}
{{- range include "tokenloom.models" . | fromJsonArray -}}
  {{- $model := . -}}
  {{- range include "tokenloom.claims" . | fromJsonArray | uniq -}}
    {{- if hasKey $owners . -}}
      {{- fail (printf "%s and %s both have %s; give each its own" (get $owners .) $model.name .) -}}
    {{- end -}}
    {{- $_ := set $owners . $model.name -}}
  {{- end -}}
{{- end -}}
