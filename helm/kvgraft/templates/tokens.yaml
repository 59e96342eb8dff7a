apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "tokens") | nindent 2 }}
data:
  tokens.toml: |
    format = 1

    [tokens]
    admin = { file = "admin-token", grants = { "*" = "admin" } }
    {{- if not .Values.oidc.serviceAccounts.enabled }}
    gc = { file = "gc-token", grants = { "*" = "admin" } }
    audit = { file = "audit-token", grants = { "*" = "read" } }
    worker = { file = "worker-token", grants = { {{ quote .Values.workers.namespace }} = "write" } }
    {{- with include "kvgraft.serverRight" . }}
    server = { file = "server-token", grants = { {{ quote $.Values.workers.namespace }} = {{ quote . }} } }
    {{- end }}
    {{- end }}
