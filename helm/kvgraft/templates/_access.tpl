{{/* The file for `serve --oidc`, or nothing. */}}
{{- define "kvgraft.issuers" -}}
{{- with .Values.oidc.issuers }}
{{ . }}
{{ end }}
{{- with .Values.oidc.serviceAccounts }}
{{- if .enabled }}
{{- $own := printf "%s:%s" $.Release.Namespace (include "kvgraft.name" $) }}
{{- $jobs := dict
    (print $own "-gc") (dict "*" "admin")
    (print $own "-audit") (dict "*" "read")
    (print $own "-worker") (dict $.Values.workers.namespace "write") }}
[issuers.kubernetes]
url = {{ toJson .issuer }}
audience = {{ toJson .audience }}
{{- with .keysUrl }}
keys_url = {{ toJson . }}
ca_cert = "ca.crt"
token_file = "token"
{{- end }}
{{- range $accounts := list $jobs .grants }}
{{- range $account, $grants := $accounts }}

[[issuers.kubernetes.rules]]
claims.sub = {{ print "system:serviceaccount:" $account | toJson }}
{{- range $namespace, $right := $grants }}
grants.{{ toJson $namespace }} = {{ toJson $right }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The stored tokens that the registry declares, as a JSON list. */}}
{{- define "kvgraft.storedTokens" -}}
{{- .Values.oidc.serviceAccounts.enabled | ternary (list "admin") (list "admin" "gc" "audit" "worker") | toJson -}}
{{- end -}}

{{/* For `serve --master-key`, or nothing. */}}
{{- define "kvgraft.masterKeys" -}}
{{- $named := list }}
{{- range .Values.encryption.masterKeys }}
{{- $named = append $named (contains ":" . | ternary . (print "/kvgraft/master/" .)) }}
{{- end }}
{{- join "," $named -}}
{{- end -}}
