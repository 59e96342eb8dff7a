{{- with .Values.gc }}
{{- if .enabled }}
---
{{ include "kvgraft.cronJob" (dict "root" $ "name" "gc" "schedule" .schedule "account" "gc" "args" (prepend .args "gc")) }}
{{- end }}
{{- end }}
{{- with .Values.audit }}
{{- if .enabled }}
---
{{ include "kvgraft.cronJob" (dict "root" $ "name" "audit" "schedule" .schedule "account" "audit" "args" (prepend .args "audit") "home" .existingClaim) }}
{{- end }}
{{- end }}
{{- $worker := dict "root" . "account" "worker" }}
{{- with .Values.replay }}
{{- if .enabled }}
{{- /* A replay also compares the logits and canary that trusted depositors signed. It grafts nothing. */}}
{{- $job := dict "name" "replay" "schedule" .schedule "key" "replayer.pem" "before" (list "key" "sync" "--yes") }}
{{- $_ := set $job "args" (concat (list "replay" "--pending") $.Values.workers.args) }}
---
{{ include "kvgraft.cronJob" (merge $job $worker) }}
{{- end }}
{{- end }}
{{- with .Values.deposit }}
{{- if .enabled }}
{{- $shard := printf "$(JOB_COMPLETION_INDEX)/%d" (int .shards) }}
{{- $job := dict "name" "deposit" "key" "depositor.pem" "before" (list "doctor") "corpus" . }}
{{- $_ := set $job "args" (concat (list "deposit" "/kvgraft/corpus" "--tag" .name "--shard" $shard) $.Values.workers.args .args) }}
{{- $pod := include "kvgraft.clientPod" (merge $job $worker) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod cannot be changed, so a change makes another Job. */}}
  {{- $suffix := printf "deposit-%s" (print $pod .run | sha256sum | trunc 8) }}
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
spec:
  completionMode: Indexed
  completions: {{ .shards }}
  parallelism: {{ .parallelism }}
  backoffLimitPerIndex: 6
  {{- include "kvgraft.lastingFailures" "FailIndex" | nindent 2 }}
  template:
    {{- $pod | nindent 4 }}
{{- end }}
{{- end }}
