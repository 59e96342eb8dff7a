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
        {{- include "kvgraft.release" . | nindent 8 }}
        app.kubernetes.io/component: migrate
    spec:
      restartPolicy: Never
      {{- include "kvgraft.pod" (dict "root" .) | nindent 6 }}
      containers:
        - name: migrate
          {{- include "kvgraft.container" (dict "root" . "image" .Values.image) | nindent 10 }}
          args: [migrate]
          resources: {{ toJson .Values.jobResources }}
          env:
            - {name: HOME, value: /tmp}
            {{- include "kvgraft.databaseEnv" . | nindent 12 }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts: [{name: scratch, mountPath: /tmp}]
      volumes: [{name: scratch, emptyDir: {}}]
{{- end }}
