# Nothing is generated, so `helm template` always gives the same objects.
credentials: {existingSecret: kvgraft-own-credentials}
tls: {existingSecret: kvgraft-own-tls, caKey: ""}
registryAddress: grpcs://kvgraft.example.com:443
database: {existingSecret: kvgraft-database}
s3: {url: s3://example-bucket/kvgraft, region: eu-west-1}
replicas: 3
podLabels: {team: search}
extraVolumes: [{name: database-authority, configMap: {name: database-authority}}]
extraVolumeMounts: [{name: database-authority, mountPath: /etc/database, readOnly: true}]
service: {type: LoadBalancer, port: 443}
serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/kvgraft"}
