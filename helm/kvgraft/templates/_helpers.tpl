{{/* Short enough for a CronJob's name, with its suffix. */}}
{{- define "kvgraft.name" -}}
{{- $plain := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name := .Values.fullnameOverride | default $plain -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "kvgraft.release" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvgraft.selector" -}}
{{ include "kvgraft.release" . }}
app.kubernetes.io/component: registry
{{- end -}}

{{/* Takes `root` and `name`. */}}
{{- define "kvgraft.podLabels" -}}
{{ include "kvgraft.release" .root }}
app.kubernetes.io/component: {{ .name }}
{{- with .root.Values.podLabels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes `root`, and as they apply `suffix`, `labels` and `annotations`. */}}
{{- define "kvgraft.metadata" -}}
name: {{ list (include "kvgraft.name" .root) .suffix | compact | join "-" | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "kvgraft.release" .root | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .annotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "kvgraft.stateless" -}}
{{- if and .Values.database.existingSecret .Values.s3.url }}true{{ end -}}
{{- end -}}

{{- define "kvgraft.several" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{- define "kvgraft.credentials" -}}
{{- .Values.credentials.existingSecret | default (printf "%s-credentials" (include "kvgraft.name" .)) -}}
{{- end -}}

{{- define "kvgraft.tlsSecret" -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "kvgraft.name" .)) -}}
{{- end -}}

{{/* Where the TLS Secret has the authority that clients must be given, if anywhere. */}}
{{- define "kvgraft.caKey" -}}
{{- if .Values.tls.enabled }}{{ empty .Values.tls.existingSecret | ternary "ca.crt" .Values.tls.caKey }}{{ end -}}
{{- end -}}

{{- define "kvgraft.scheme" -}}
{{- .Values.tls.enabled | ternary "grpcs" "grpc" -}}
{{- end -}}

{{- define "kvgraft.address" -}}
{{- $service := printf "%s.%s.svc:%d" (include "kvgraft.name" .) .Release.Namespace (int .Values.service.port) -}}
{{- .Values.registryAddress | default (printf "%s://%s" (include "kvgraft.scheme" .) $service) -}}
{{- end -}}

{{/* Takes `root`. No pod uses the Kubernetes API, and a Service's variables would start with KVGRAFT_. */}}
{{- define "kvgraft.pod" -}}
{{- $placement := .placement | default .root.Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .root.Values.podSecurityContext }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with index $placement $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes `root` and `image`. */}}
{{- define "kvgraft.container" -}}
image: {{ printf "%s:%s" .image.repository (.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ .image.pullPolicy }}
command: [kvgraft]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "kvgraft.databaseEnv" -}}
- name: KVGRAFT_DATABASE
  valueFrom:
    secretKeyRef: {{ dict "name" .Values.database.existingSecret "key" .Values.database.key | toJson }}
{{- end -}}
