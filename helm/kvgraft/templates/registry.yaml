{{- $name := include "kvgraft.name" . }}
{{- $stateless := include "kvgraft.stateless" . }}
{{- $issuers := include "kvgraft.issuers" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvgraft.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $stateless }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- else }}
    type: Recreate  # One pod has the volume at a time.
    {{- end }}
  selector:
    matchLabels:
      {{- include "kvgraft.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvgraft.podLabels" (dict "root" . "name" "registry") | nindent 8 }}
      {{- $restartFor := dict "kvgraft/worker-namespace" .Values.workers.namespace }}
      {{- with include "kvgraft.serverRight" . }}
      {{- $_ := set $restartFor "kvgraft/server-right" . }}
      {{- end }}
      {{- with $issuers }}
      {{- $_ := set $restartFor "kvgraft/issuers" (sha256sum .) }}
      {{- end }}
      annotations: {{ merge $restartFor .Values.podAnnotations | toJson }}
    spec:
      {{- include "kvgraft.pod" (dict "root" .) | nindent 6 }}
      serviceAccountName: {{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary $name "default") | quote }}
      # Calls under way get 25 seconds after the drain.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      {{- if include "kvgraft.several" . }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvgraft.selector" . | nindent 14 }}
      {{- end }}
      containers:
        - name: registry
          {{- include "kvgraft.container" (dict "root" . "image" .Values.image) | nindent 10 }}
          args: {{ concat (list "serve" "--json") .Values.extraArgs | toJson }}
          resources: {{ toJson .Values.resources }}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: health, containerPort: 7444}
            - {name: metrics, containerPort: 9464}
            {{- if .Values.web.enabled }}
            - {name: web, containerPort: 7480}
            {{- end }}
          startupProbe: {grpc: {port: 7444}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {grpc: {port: 7444}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe:
            grpc: {port: 7444, service: kvgraft.v1.RegistryService}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 2
          {{- with .Values.s3.existingSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          env:
            - {name: HOME, value: /tmp}
            - {name: KVGRAFT_LISTEN, value: "0.0.0.0:7443"}
            - {name: KVGRAFT_HEALTH_LISTEN, value: "0.0.0.0:7444"}
            - {name: KVGRAFT_METRICS_LISTEN, value: "0.0.0.0:9464"}
            {{- if .Values.web.enabled }}
            - {name: KVGRAFT_WEB, value: "0.0.0.0:7480"}
            {{- end }}
            - {name: KVGRAFT_WORKERS, value: {{ quote .Values.processes }}}
            - {name: KVGRAFT_DRAIN, value: {{ .Values.drainSeconds }}s}
            - {name: KVGRAFT_INITIAL_TOKENS, value: /kvgraft/tokens/tokens.toml}
            - {name: KVGRAFT_HOME, value: {{ empty $stateless | ternary "/kvgraft/data" "/tmp/home" }}}
            {{- if .Values.database.existingSecret }}
            {{- include "kvgraft.databaseEnv" . | nindent 12 }}
            {{- end }}
            {{- range $variable, $field := dict "STORE" "url" "S3_ENDPOINT" "endpoint" "S3_PUBLIC_ENDPOINT" "publicEndpoint" "S3_REGION" "region" }}
            {{- with get $.Values.s3 $field }}
            - {name: KVGRAFT_{{ $variable }}, value: {{ quote . }}}
            {{- end }}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: KVGRAFT_TLS_CERT, value: /kvgraft/tls/tls.crt}
            - {name: KVGRAFT_TLS_KEY, value: /kvgraft/tls/tls.key}
            {{- else }}
            - {name: KVGRAFT_INSECURE, value: "true"}
            {{- end }}
            {{- if $issuers }}
            - {name: KVGRAFT_OIDC, value: /kvgraft/oidc/issuers.toml}
            {{- end }}
            {{- with include "kvgraft.masterKeys" . }}
            - {name: KVGRAFT_MASTER_KEY, value: {{ quote . }}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: tokens, mountPath: /kvgraft/tokens, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /kvgraft/tls, readOnly: true}
            {{- end }}
            {{- if not $stateless }}
            - {name: data, mountPath: /kvgraft/data}
            {{- end }}
            {{- if $issuers }}
            - {name: oidc, mountPath: /kvgraft/oidc, readOnly: true}
            {{- end }}
            {{- if .Values.encryption.existingSecret }}
            - {name: master, mountPath: /kvgraft/master, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        - name: tokens
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ $name }}-tokens}
              - secret:
                  name: {{ include "kvgraft.credentials" . | quote }}
                  items:
                    {{- range include "kvgraft.storedTokens" . | fromJsonArray }}
                    - {key: {{ . }}-token, path: {{ . }}-token}
                    {{- end }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "kvgraft.tlsSecret" . | quote }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
            defaultMode: 0440
        {{- end }}
        {{- if $issuers }}
        - name: oidc
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ $name }}-oidc}
              {{- if and .Values.oidc.serviceAccounts.enabled .Values.oidc.serviceAccounts.keysUrl }}
              - configMap: {name: kube-root-ca.crt}
              - serviceAccountToken: {path: token}
              {{- end }}
        {{- end }}
        {{- with .Values.encryption.existingSecret }}
        - {name: master, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- if not $stateless }}
        - name: data
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
        {{- end }}
{{- if not (or $stateless .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "annotations" (dict "helm.sh/resource-policy" "keep")) | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote .Values.persistence.size }}}}
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata := include "kvgraft.metadata" (dict "root" . "annotations" .Values.serviceAccount.annotations) | fromYaml }}
  {{- set $metadata "name" (.Values.serviceAccount.name | default $name) | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
