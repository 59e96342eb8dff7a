{{- $name := include "kvgraft.name" . }}
{{- $keep := dict "helm.sh/resource-policy" "keep" }}
{{- if not .Values.credentials.existingSecret }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace (include "kvgraft.credentials" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "credentials" "annotations" $keep) | nindent 2 }}
data:
  {{- range $key := list "admin-token" "gc-token" "audit-token" "worker-token" "server-token" }}
  {{- $new := printf "kvg1_%s_%s" (randBytes 32 | sha256sum | trunc 12) (randBytes 32 | sha256sum) }}
  {{ $key }}: {{ get $held $key | default (b64enc $new) }}
  {{- end }}
  server-api-key: {{ get $held "server-api-key" | default (randBytes 32 | sha256sum | b64enc) }}
  {{- range $key := list "depositor.pem" "replayer.pem" "server.pem" }}
  {{ $key }}: {{ get $held $key | default (genPrivateKey "ed25519" | b64enc) }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "kvgraft.tlsSecret" .) }}
{{- $data := $old.data | default dict }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
{{- $own := list $name $service (printf "%s.svc" $service) (printf "%s.svc.cluster.local" $service) "localhost" "127.0.0.1" }}
{{- $names := concat $own .Values.tls.extraNames (list .Values.ingress.host .Values.gateway.host) | compact | uniq }}
{{- /* New names get a new certificate from the same authority, so clients go on trusting it. */}}
{{- if ne (join " " $names) (dig "metadata" "annotations" "kvgraft/names" "" $old) }}
{{- $authority := "" }}
{{- if hasKey $data "ca.key" }}
{{- $authority = buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
{{- else }}
{{- $authority = genCA (printf "%s authority" $name) 3650 }}
{{- end }}
{{- $addresses := list }}
{{- range $names }}
{{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ end }}
{{- end }}
{{- $hosts := $names }}
{{- range $addresses }}{{ $hosts = without $hosts . }}{{ end }}
{{- $leaf := genSignedCert $name $addresses $hosts 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- $annotations := merge (dict "kvgraft/names" (join " " $names)) $keep }}
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "tls" "annotations" $annotations) | nindent 2 }}
data: {{ toJson $data }}
{{- if .Values.gateway.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "authority") | nindent 2 }}
data: {ca.crt: {{ get $data "ca.crt" | b64dec | toJson }}}
{{- end }}
{{- end }}
