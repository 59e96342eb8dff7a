{{- $name := include "kvgraft.name" . }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvgraft.release" $ | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints: [{port: metrics, interval: {{ .interval }}}]
{{- if include "kvgraft.serverRight" $ }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "servers" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvgraft.serverSelector" $ | nindent 6 }}
  endpoints: [{port: http, interval: {{ .interval }}}]
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- $here := printf "namespace=%q" $.Release.Namespace }}
  {{- $.Files.Get "files/alerts.yaml"
      | replace "job=\"kvgraft\"" (printf "job=\"%s-metrics\",%s" $name $here)
      | replace "job_name=~\"kvgraft-" (printf "%s,job_name=~\"%s-" $here $name)
      | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "dashboard" "labels" .labels) | nindent 2 }}
data:
  kvgraft.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
