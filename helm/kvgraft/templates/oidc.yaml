{{- if include "kvgraft.issuers" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "oidc") | nindent 2 }}
data:
  issuers.toml: {{ include "kvgraft.issuers" . | toJson }}
{{- end }}
{{- if .Values.oidc.serviceAccounts.enabled }}
{{- range include "kvgraft.accounts" . | fromJsonArray }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" .) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
