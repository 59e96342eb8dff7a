{{- /* On a volume there is one replica, which migrates as it starts. */}}
{{- if .Values.database.existingSecret }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "migrate" "annotations" $hook) | nindent 2 }}
spec:
  backoffLimit: 3
  {{- include "kvgraft.lastingFailures" "FailJob" | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "kvgraft.podLabels" (dict "root" . "name" "migrate") | nindent 8 }}
      annotations: {{ toJson .Values.jobAnnotations }}
    spec:
      restartPolicy: Never
      {{- include "kvgraft.pod" (dict "root" .) | nindent 6 }}
      containers:
        - name: migrate
          {{- include "kvgraft.container" (dict "root" . "image" .Values.image) | nindent 10 }}
          args: [migrate]
          resources: {{ toJson .Values.jobResources }}
          env:
            - {name: KVGRAFT_HOME, value: /tmp/home}
            {{- include "kvgraft.databaseEnv" . | nindent 12 }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts: {{ prepend .Values.extraVolumeMounts (dict "name" "scratch" "mountPath" "/tmp") | toJson }}
      volumes: {{ prepend .Values.extraVolumes (dict "name" "scratch" "emptyDir" dict) | toJson }}
{{- end }}
