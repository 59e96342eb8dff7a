{{- $service := printf "%s-web" (include "kvgraft.name" .) }}
{{- $scheme := .Values.tls.enabled | ternary "https" "http" }}
{{- with .Values.web }}
{{- if .enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "web") | nindent 2 }}
spec:
  selector:
    {{- include "kvgraft.selector" $ | nindent 4 }}
  ports: [{name: web, port: 7480, targetPort: web, appProtocol: {{ $scheme }}}]
{{- if and .host $.Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $nginx := dict "nginx.ingress.kubernetes.io/backend-protocol" (upper $scheme) }}
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "web" "annotations" (merge $nginx $.Values.ingress.annotations)) | nindent 2 }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote .host }}]{{ with .tlsSecret }}, secretName: {{ quote . }}{{ end }}}]
  rules:
    - host: {{ quote .host }}
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: {{ quote $service }}, port: {name: web}}}}]}
{{- end }}
{{- if and .host $.Values.gateway.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvgraft.metadata" (dict "root" $ "suffix" "web") | nindent 2 }}
spec:
  parentRefs: {{ toJson $.Values.gateway.parentRefs }}
  hostnames: [{{ quote .host }}]
  rules:
    - backendRefs: [{name: {{ quote $service }}, port: 7480}]
{{- end }}
{{- end }}
{{- end }}
