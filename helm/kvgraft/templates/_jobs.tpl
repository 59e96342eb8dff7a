{{/*
The pod of a job that is a client of the registry. Takes `root`, `name`, `account` and `args`, and as they apply
`key` (which makes it a worker), `before` (a command to run first), `home` (a claim), `corpus` and `lasting`.
`annotations` replaces the jobs' own. `podFields`, `containerFields` and `env` add to the pod and its main container.
*/}}
{{- define "kvgraft.clientPod" -}}
{{- $workers := .key | empty | ternary dict .root.Values.workers -}}
metadata:
  labels:
    {{- include "kvgraft.podLabels" . | nindent 4 }}
  annotations: {{ hasKey . "annotations" | ternary .annotations .root.Values.jobAnnotations | toJson }}
spec:
  restartPolicy: {{ .lasting | empty | ternary "Never" "Always" }}
  {{- include "kvgraft.pod" (dict "root" .root "placement" $workers) | nindent 2 }}
  {{- if .root.Values.oidc.serviceAccounts.enabled }}
  serviceAccountName: {{ printf "%s-%s" (include "kvgraft.name" .root) .account | quote }}
  {{- end }}
  {{- with .podFields }}
  {{- . | nindent 2 }}
  {{- end }}
  {{- if .before }}
  initContainers:
    - name: prepare
      args: {{ toJson .before }}
      resources: {{ toJson .root.Values.jobResources }}
      {{- include "kvgraft.clientContainer" (omit . "env") | nindent 6 }}
  {{- end }}
  containers:
    - name: {{ .name }}
      args: {{ toJson .args }}
      {{- $resources := deepCopy ($workers.resources | default .root.Values.jobResources) }}
      {{- if $workers.gpus }}
      {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $workers.gpus)) }}
      {{- end }}
      resources: {{ toJson $resources }}
      {{- with .containerFields }}
      {{- . | nindent 6 }}
      {{- end }}
      {{- include "kvgraft.clientContainer" . | nindent 6 }}
  volumes:
    - {name: scratch, emptyDir: {}}
    {{- with .root.Values.oidc.serviceAccounts }}
    {{- if .enabled }}
    - name: identity
      projected: {sources: [{serviceAccountToken: {path: token, audience: {{ quote .audience }}}}]}
    {{- end }}
    {{- end }}
    {{- with include "kvgraft.caKey" .root }}
    - name: authority
      secret:
        secretName: {{ include "kvgraft.tlsSecret" $.root | quote }}
        items: [{key: {{ quote . }}, path: ca.crt}]
    {{- end }}
    {{- with .key }}
    - name: key
      secret:
        secretName: {{ include "kvgraft.credentials" $.root | quote }}
        items: [{key: {{ . }}, path: signing.pem}]
        defaultMode: 0440
    {{- end }}
    {{- with .home }}
    - {name: home, persistentVolumeClaim: {claimName: {{ quote . }}}}
    {{- end }}
    {{- with .corpus }}
    - {name: corpus, persistentVolumeClaim: {claimName: {{ quote .existingClaim }}, readOnly: true}}
    {{- end }}
    {{- range $workers.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{- define "kvgraft.clientContainer" -}}
{{- $workers := .key | empty | ternary dict .root.Values.workers -}}
{{ include "kvgraft.container" (dict "root" .root "image" ($workers.image | default .root.Values.image)) }}
env:
  - {name: HOME, value: /tmp}
  - {name: KVGRAFT_REGISTRY, value: {{ include "kvgraft.address" .root | quote }}}
  - {name: KVGRAFT_CACHE_SIZE, value: "0"}
  {{- if .root.Values.oidc.serviceAccounts.enabled }}
  - {name: KVGRAFT_TOKEN_FILE, value: /kvgraft/identity/token}
  {{- else }}
  - name: KVGRAFT_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "kvgraft.credentials" .root | quote }}, key: {{ .account }}-token}
  {{- end }}
  {{- if include "kvgraft.caKey" .root }}
  - {name: KVGRAFT_CA_CERT, value: /kvgraft/authority/ca.crt}
  {{- end }}
  - {name: KVGRAFT_HOME, value: {{ empty .home | ternary "/tmp/home" "/kvgraft/home" }}}
  {{- if .key }}
  - {name: KVGRAFT_SIGNING_KEY, value: /kvgraft/key/signing.pem}
  - {name: KVGRAFT_NAMESPACE, value: {{ quote $workers.namespace }}}
  {{- end }}
  {{- if $workers.gpus }}
  - {name: KVGRAFT_REQUIRE_GPU, value: "1"}
  {{- end }}
  {{- with $workers.model }}
  - {name: KVGRAFT_MODEL, value: {{ quote . }}}
  {{- end }}
  {{- range .env }}
  - {{ toJson . }}
  {{- end }}
  {{- range $workers.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- if .root.Values.oidc.serviceAccounts.enabled }}
  - {name: identity, mountPath: /kvgraft/identity, readOnly: true}
  {{- end }}
  {{- if include "kvgraft.caKey" .root }}
  - {name: authority, mountPath: /kvgraft/authority, readOnly: true}
  {{- end }}
  {{- if .key }}
  - {name: key, mountPath: /kvgraft/key, readOnly: true}
  {{- end }}
  {{- if .home }}
  - {name: home, mountPath: /kvgraft/home}
  {{- end }}
  {{- with .corpus }}
  - {name: corpus, mountPath: /kvgraft/corpus, subPath: {{ quote .subPath }}, readOnly: true}
  {{- end }}
  {{- range $workers.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* Takes `schedule`, and what kvgraft.clientPod does. */}}
{{- define "kvgraft.cronJob" -}}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "kvgraft.metadata" (dict "root" .root "suffix" .name) | nindent 2 }}
spec:
  schedule: {{ quote .schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: {{ int .root.Values.jobDeadlineSeconds }}
      {{- include "kvgraft.lastingFailures" "FailJob" | nindent 6 }}
      template:
        {{- include "kvgraft.clientPod" . | nindent 8 }}
{{- end -}}

{{/* Bad input and findings would only come again, and a pod that was evicted has not failed. */}}
{{- define "kvgraft.lastingFailures" -}}
podFailurePolicy:
  rules:
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
    - {action: {{ . }}, onExitCodes: {operator: In, values: [2, 5]}}
{{- end -}}
