{{- $name := include "kvgraft.name" . }}
{{- with .Values.gateway }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  {{- include "kvgraft.metadata" (dict "root" $) | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: [{{ quote .host }}]
  rules:
    - backendRefs: [{name: {{ quote $name }}, port: {{ $.Values.service.port }}}]
{{- if $.Values.tls.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "kvgraft.metadata" (dict "root" $) | nindent 2 }}
spec:
  targetRefs: [{group: "", kind: Service, name: {{ quote $name }}}{{ if $.Values.web.enabled }}, {group: "", kind: Service, name: {{ printf "%s-web" $name | quote }}}{{ end }}]
  validation:
    hostname: {{ quote .host }}
    {{- if include "kvgraft.caKey" $ }}
    {{- $authority := empty $.Values.tls.existingSecret | ternary (printf "%s-authority" $name) .caConfigMap }}
    caCertificateRefs: [{group: "", kind: ConfigMap, name: {{ quote $authority }}}]
    {{- else }}
    wellKnownCACertificates: System
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
