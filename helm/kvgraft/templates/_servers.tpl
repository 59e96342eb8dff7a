{{- define "kvgraft.serverSelector" -}}
{{ include "kvgraft.release" . }}
app.kubernetes.io/component: servers
{{- end -}}

{{/* A stopping server takes requests for `drainSeconds`, finishes them, and then has 10 s to store turns and 20 to exit. */}}
{{- define "kvgraft.serverGraceSeconds" -}}
{{- $drain := .Values.servers.drain }}
{{- $unit := get (dict "s" 1 "m" 60 "h" 3600) (regexFind "[smh]" $drain) }}
{{- add .Values.drainSeconds (mul (regexFind "[0-9]+" $drain) $unit) 30 -}}
{{- end -}}

{{- define "kvgraft.serverPodFields" -}}
terminationGracePeriodSeconds: {{ include "kvgraft.serverGraceSeconds" . }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "kvgraft.serverSelector" . | nindent 8 }}
{{- end -}}

{{- define "kvgraft.serverContainerFields" -}}
ports: [{name: http, containerPort: 8000}]
# A server listens only once its model has loaded. It answers /health while the model is busy.
startupProbe:
  httpGet: {path: /health, port: 8000}
  periodSeconds: 5
  timeoutSeconds: 4
  failureThreshold: {{ div (add .Values.servers.startupSeconds 4) 5 }}
livenessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, timeoutSeconds: 4, failureThreshold: 2}
# A server stops listening at SIGTERM, so the Service must learn of it first. Kubernetes 1.29 has no `sleep` action.
lifecycle: {preStop: {exec: {command: [sleep, {{ int .Values.drainSeconds | quote }}]}}}
{{- end -}}
