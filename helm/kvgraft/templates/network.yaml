{{- $name := include "kvgraft.name" . }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvgraft.metadata" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvgraft.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      appProtocol: {{ .Values.tls.enabled | ternary "https" "kubernetes.io/h2c" }}
---
# Apart, so that a load balancer never exposes metrics, and a replica that is not ready is still scraped.
apiVersion: v1
kind: Service
metadata:
  {{- $labels := dict "app.kubernetes.io/component" "metrics" }}
  {{- include "kvgraft.metadata" (dict "root" . "suffix" "metrics" "labels" $labels) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvgraft.selector" . | nindent 4 }}
  ports: [{name: metrics, port: 9464, targetPort: metrics}]
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $nginx := dict
      "nginx.ingress.kubernetes.io/backend-protocol" (include "kvgraft.scheme" $ | upper)
      "nginx.ingress.kubernetes.io/proxy-body-size" "0"
      "nginx.ingress.kubernetes.io/proxy-read-timeout" "600" }}
  {{- include "kvgraft.metadata" (dict "root" $ "annotations" (mergeOverwrite $nginx .annotations)) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ quote $name }}, port: {name: grpc}}}}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $neighbours := list (dict "podSelector" dict) }}
{{- $jobs := dict "podSelector" (dict "matchLabels" (include "kvgraft.release" $ | fromYaml)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvgraft.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvgraft.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: grpc}{{ if $.Values.web.enabled }}, {port: web}{{ end }}]
      from: {{ append (.clients | default $neighbours) $jobs | toJson }}
    - ports: [{port: metrics}]
      from: {{ .monitors | default $neighbours | toJson }}
  {{- if .egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml .egress | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
