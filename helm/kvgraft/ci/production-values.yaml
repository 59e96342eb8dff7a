# Replicas on PostgreSQL and S3, behind an ingress, with monitoring. Make the Secrets first:
#   kubectl create secret generic kvgraft-database --from-literal=url=postgresql://…
#   kubectl create secret generic kvgraft-s3 --from-literal=AWS_ACCESS_KEY_ID=… --from-literal=AWS_SECRET_ACCESS_KEY=…
#   kubectl create secret generic kvgraft-master --from-literal=first="$(openssl rand -hex 32)"
image: {repository: example.com/kvgraft-registry}
database: {existingSecret: kvgraft-database}
s3: {url: s3://example-bucket/kvgraft, region: eu-west-1, existingSecret: kvgraft-s3}
encryption: {existingSecret: kvgraft-master, masterKeys: [first]}
oidc:
  serviceAccounts:
    enabled: true
    grants: {"serving:chat": {docs: learn}}
  issuers: |
    [issuers.company]
    url = "https://id.example.com"
    client_id = "kvgraft"
    rules = [{claims = {groups = "platform"}, grants = {"*" = "admin"}}]
autoscaling: {enabled: true}
ingress: {enabled: true, className: nginx, host: kvgraft.example.com, tlsSecret: kvgraft-example-com}
web: {enabled: true, host: console.kvgraft.example.com, tlsSecret: kvgraft-example-com}
networkPolicy:
  enabled: true
  clients:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: serving}}
  monitors:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  egress:
    - ports: [{port: 5432}, {port: 443}, {port: 6443}]
monitoring:
  serviceMonitor: {enabled: true}
  rules: {enabled: true}
  dashboard: {enabled: true}
gc: {args: [--all-namespaces, --unused-for, 90d]}
