# Two replicas, a corpus that GPU workers deposit in two shards, and a second key that replays it.
# Two model servers share their conversations, and more workers deposit what they want.
# The claim `corpus` holds the files, and `models` a model's folder. `audit` is a small empty one.
image: {repository: example.com/kvgraft-registry}
replicas: 2
database: {existingSecret: kvgraft-database}
s3: {url: s3://kvgraft/team, endpoint: "http://minio.storage.svc:9000", existingSecret: kvgraft-s3}
workers:
  image: {repository: example.com/kvgraft-worker}
  namespace: docs
  model: /models/chat
  volumes: [{name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}]
  volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
deposit: {enabled: true, name: handbook, existingClaim: corpus, shards: 2, parallelism: 2}
replay: {enabled: true}
work: {enabled: true, autoscaling: {enabled: true}}
servers: {enabled: true, replicas: 2, conversations: true, learn: true}
audit: {args: [--read-data], existingClaim: audit}
