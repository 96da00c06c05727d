{{- $made := dict }}
{{- range include "tokenloom.models" . | fromJsonArray }}
{{- $account := .Values.serviceAccount }}
{{- $name := include "tokenloom.serviceAccount" . }}
{{- $annotations := $account.annotations | default dict }}
{{- if and $account.create (not (hasKey $made $name)) }}
{{- $_ := set $made $name $annotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tokenloom.metadata" (list . $account) | nindent 2 }}
automountServiceAccountToken: false
{{- else if and $account.create (not (deepEqual $annotations (get $made $name))) }}
{{- fail (printf "%sanother model makes the service account %s with other annotations; set serviceAccount.name" .where $name) }}
{{- end }}
{{- end }}
