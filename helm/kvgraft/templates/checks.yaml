{{- if and (include "kvgraft.several" .) (not (include "kvgraft.stateless" .)) }}
{{- fail "more than one replica needs both database.existingSecret and s3.url" }}
{{- end }}
{{- if and (not .Values.s3.url) (or .Values.s3.endpoint .Values.s3.publicEndpoint .Values.s3.existingSecret) }}
{{- fail "the s3 values need s3.url, such as s3://bucket/prefix" }}
{{- end }}
{{- if and .Values.autoscaling.enabled (gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas)) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and (or .Values.deposit.enabled .Values.replay.enabled .Values.work.enabled) (not .Values.workers.model) (not (has "--engine-config" .Values.workers.args)) }}
{{- fail "deposit, replay and work need workers.model" }}
{{- end }}
{{- with .Values.work.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "work.autoscaling.minReplicas is above work.autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
{{- if include "kvgraft.serverRight" . }}
{{- if not .Values.workers.model }}
{{- fail "servers need workers.model" }}
{{- end }}
{{- range .Values.workers.args }}
{{- if regexMatch "^--(engine|engine-config|config)(=|$)" . }}
{{- fail (printf "servers get workers.args too, and serve-model does not take %s" .) }}
{{- end }}
{{- end }}
{{- /* The chart derives the token's right, the pod's grace and the Service from these. */}}
{{- $values := dict
    "--conversations" "servers.conversations"
    "--learn" "servers.learn"
    "--drain" "servers.drain"
    "--listen" "servers.service.port"
    "--namespace" "workers.namespace"
    "-n" "workers.namespace"
    "--api-key" "server-api-key in the credentials' Secret" }}
{{- range .Values.servers.args }}
{{- $flag := splitList "=" . | first }}
{{- with get $values $flag }}
{{- fail (printf "servers.args cannot have %s: set %s" $flag .) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.deposit.enabled (not .Values.deposit.existingClaim) }}
{{- fail "deposit needs deposit.existingClaim, the claim that holds the corpus" }}
{{- end }}
{{- with .Values.gateway }}
{{- if and .enabled (not (and .host .parentRefs)) }}
{{- fail "the gateway's route needs gateway.host and gateway.parentRefs" }}
{{- end }}
{{- if and .enabled $.Values.tls.existingSecret (include "kvgraft.caKey" $) (not .caConfigMap) }}
{{- fail "a gateway cannot read an authority from a Secret: set gateway.caConfigMap, or tls.caKey to \"\" for a public one" }}
{{- end }}
{{- end }}
{{- if and .Values.web.host (not (and .Values.web.enabled (or .Values.ingress.enabled .Values.gateway.enabled))) }}
{{- fail "web.host needs web.enabled, and gateway.enabled or ingress.enabled" }}
{{- end }}
{{- if and .Values.web.host (has .Values.web.host (list .Values.ingress.host .Values.gateway.host)) }}
{{- fail "web.host must differ from the registry's own host" }}
{{- end }}
{{- range .Values.encryption.masterKeys }}
{{- if not (or (contains ":" .) $.Values.encryption.existingSecret) }}
{{- fail "encryption.masterKeys names keys of a Secret: set encryption.existingSecret" }}
{{- end }}
{{- end }}
{{- if and .Values.encryption.existingSecret (not .Values.encryption.masterKeys) }}
{{- fail "encryption.existingSecret needs encryption.masterKeys, the names of its keys" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "the ingress needs ingress.host" }}
{{- end }}
