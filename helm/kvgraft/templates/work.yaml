{{- with .Values.work }}
{{- if .enabled }}
{{- $job := dict "root" $ "name" "work" "account" "worker" "key" "depositor.pem" "lasting" true }}
{{- $_ := set $job "args" (prepend $.Values.workers.args "work") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "work") | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  # A new worker may need the old one's GPU. The queue waits meanwhile.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      {{- include "kvgraft.release" $ | nindent 6 }}
      app.kubernetes.io/component: work
  template:
    {{- include "kvgraft.clientPod" $job | nindent 4 }}
{{- with .autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "work") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ printf "%s-work" (include "kvgraft.name" $) | quote }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: kvgraft_wanted_prefixes
          selector:
            matchLabels: {in_namespace: {{ quote $.Values.workers.namespace }}}
            matchExpressions: [{key: state, operator: In, values: [waiting, leased]}]
        target: {type: AverageValue, averageValue: {{ quote .prefixesPerWorker }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
