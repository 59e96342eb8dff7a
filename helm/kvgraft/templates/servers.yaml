{{- with .Values.servers }}
{{- if .enabled }}
{{- $several := gt (int .replicas) 1 }}
{{- $args := list "serve-model" "--listen" "0.0.0.0:8000" "--drain" .drain }}
{{- if .conversations }}
{{- $args = append $args "--conversations" }}
{{- end }}
{{- if .learn }}
{{- $args = append $args "--learn" }}
{{- end }}
{{- $apiKey := dict "secretKeyRef" (dict "name" (include "kvgraft.credentials" $) "key" "server-api-key") }}
{{- /* A server trusts its own key, which every replica has, and the signers that `key sync` finds. */}}
{{- $pod := dict
    "root" $
    "name" "servers"
    "account" "server"
    "key" "server.pem"
    "lasting" true
    "before" (list "key" "sync" "--yes")
    "args" (concat $args $.Values.workers.args .args)
    "env" (list (dict "name" "KVGRAFT_API_KEY" "valueFrom" $apiKey))
    "annotations" .podAnnotations
    "podFields" (include "kvgraft.serverPodFields" $)
    "containerFields" (include "kvgraft.serverContainerFields" $) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "servers") | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  {{- if .strategy }}
  strategy: {{ toJson .strategy }}
  {{- else if and $several $.Values.workers.gpus }}
  # A new server may need the old one's GPU. The others take the requests meanwhile.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  # One step of a rollout stops a server, pulls an image and loads the model.
  progressDeadlineSeconds: {{ add (include "kvgraft.serverGraceSeconds" $) 600 .startupSeconds }}
  selector:
    matchLabels:
      {{- include "kvgraft.serverSelector" $ | nindent 6 }}
  template:
    {{- include "kvgraft.clientPod" $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $labels := dict "app.kubernetes.io/component" "servers" }}
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "servers" "labels" $labels "annotations" .service.annotations) | nindent 2 }}
spec:
  type: {{ .service.type }}
  selector:
    {{- include "kvgraft.serverSelector" $ | nindent 4 }}
  ports: [{name: http, port: {{ .service.port }}, targetPort: http, appProtocol: http}]
{{- if and $several $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "servers") | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  # A server that cannot load its model must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvgraft.serverSelector" $ | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
