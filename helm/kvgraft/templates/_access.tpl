{{/* The least right that the model servers need, or nothing if there are none. */}}
{{- define "kvgraft.serverRight" -}}
{{- with .Values.servers }}
{{- if not .enabled }}
{{- else if .conversations }}converse
{{- else if .learn }}learn
{{- else }}read
{{- end }}
{{- end }}
{{- end -}}

{{/* The accounts of the chart's own pods, as a JSON list. */}}
{{- define "kvgraft.accounts" -}}
{{- $accounts := list "gc" "audit" "worker" }}
{{- if include "kvgraft.serverRight" . }}
{{- $accounts = append $accounts "server" }}
{{- end }}
{{- toJson $accounts -}}
{{- end -}}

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
{{- with include "kvgraft.serverRight" $ }}
{{- $_ := set $jobs (print $own "-server") (dict $.Values.workers.namespace .) }}
{{- end }}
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
{{- $accounts := include "kvgraft.accounts" . | fromJsonArray }}
{{- .Values.oidc.serviceAccounts.enabled | ternary (list "admin") (prepend $accounts "admin") | toJson -}}
{{- end -}}

{{/* For `serve --master-key`, or nothing. */}}
{{- define "kvgraft.masterKeys" -}}
{{- $named := list }}
{{- range .Values.encryption.masterKeys }}
{{- $named = append $named (contains ":" . | ternary . (print "/kvgraft/master/" .)) }}
{{- end }}
{{- join "," $named -}}
{{- end -}}
