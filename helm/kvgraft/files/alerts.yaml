# Prometheus rules for replicas that are scraped as the job `kvgraft`. The chart puts in its own selectors.
groups:
  - name: kvgraft
    rules:
      - alert: KvgraftDown
        expr: absent(up{job="kvgraft"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No kvgraft replica answers.
          description: Prefix lookups fall back to computing, and all else fails. Read the pods' events and logs.
      - alert: KvgraftDependencyDown
        expr: max by (dependency) (kvgraft_dependency_up{job="kvgraft"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No kvgraft replica reaches its {{ $labels.dependency }}.
          description: Calls that need it fail. The replicas' log has the cause, after "will fail".
      - alert: KvgraftDivergence
        expr: sum(increase(kvgraft_divergences_total{job="kvgraft"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Two deposits with one fingerprint have different bytes.
          description: A machine is faulty or a key is misused. Run `kvgraft audit`, and replay both artifacts.
      - alert: KvgraftDispute
        expr: sum(increase(kvgraft_disputes_total{job="kvgraft"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: A replay found state that it does not compute.
          description: Clients that trust the replayer no longer graft it. Run `kvgraft audit`.
      - alert: KvgraftDamagedChunks
        expr: sum by (where) (increase(kvgraft_integrity_failures_total{job="kvgraft"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Chunks failed their digest, in the {{ $labels.where }}.
          description: None reached a model. Run `kvgraft audit --read-data`, and deposit again what it names.
      - alert: KvgraftErrors
        expr: >-
          sum(rate(kvgraft_calls_total{job="kvgraft",status=~"INTERNAL|UNAVAILABLE"}[5m]))
          / sum(rate(kvgraft_calls_total{job="kvgraft"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls fail inside the registry.
          description: The log has each failure, with its request id.
      - alert: KvgraftSlowLookups
        expr: >-
          histogram_quantile(0.99,
          sum by (le) (rate(kvgraft_call_seconds_bucket{job="kvgraft",method="LookupPrefix"}[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1% of prefix lookups take over half a second.
          description: Add replicas, or look at the database's load.
      - alert: KvgraftFingerprintMisses
        expr: >-
          sum(rate(kvgraft_lookups_total{job="kvgraft",result="another fingerprint"}[30m]))
          / sum(rate(kvgraft_lookups_total{job="kvgraft"}[30m])) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of lookups are for prompts that are stored for another fingerprint.
          description: A model, library or kind of GPU has changed. Deposit again on the new machines.
      - alert: KvgraftJobFailed
        # From kube-state-metrics.
        expr: kube_job_failed{job_name=~"kvgraft-(gc|audit|replay|deposit)-.*",condition="true"} == 1
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.job_name }} failed.
          description: Its log says why. An audit or a replay fails when it has a finding. Delete the Job to clear this.
