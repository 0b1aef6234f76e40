# Prometheus rules for one cluster. In a Prometheus that holds several, add the cluster's label to each aggregation.
groups:
  - name: kubelet-ca
    rules:
      - alert: KubeletCAExpiring
        expr: min by (id) (kubelet_ca_ca_expiry_timestamp_seconds{state="active"}) - time() < 90 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The CA that signs kubelet certificates expires within 90 days.
          runbook: Run `kubelet-ca ca rotate`. By ordinary renewal it takes one certificate lifetime. If the servers only approve, renew the cluster CA instead.
      - alert: KubeletCACrossCertificateExpiring
        expr: min by (id) (kubelet_ca_cross_certificate_expiry_timestamp_seconds) - time() < 90 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Within 90 days, verifiers and new nodes that trust only an older CA will stop working.
          runbook: Give them the current bundle, then retire and forget that CA. See "A long history" in docs/rotation.md.
      - alert: KubeletCertificateExpiring
        expr: max by (source) (kubelet_ca_kubelets_late{overdue="true"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A kubelet has not renewed its certificate, which is nearly or already expired.
          runbook: Run `kubelet-ca doctor`. It names the node, and why its request waits.
      - alert: KubeletNotVerified
        # A kubelet that is down has alerts of its own.
        expr: max by (verdict) (kubelet_ca_kubelets{verdict!~"ok|unreachable"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A kubelet serves a certificate that does not verify. The label `verdict` says why.
          runbook: Run `kubelet-ca doctor`. For a kubelet that signs its own, run `kubelet-ca enable`.
      - alert: KubeletCAVerifierStopped
        # The last values bridge a change of leader. The alert's own past keeps it firing once the last 1 is over three days old.
        expr: >-
          (max by (verifier) (kubelet_ca_verifier_verifies) or max by (verifier) (last_over_time(kubelet_ca_verifier_verifies[10m]))) == 0
          and on (verifier)
          (max_over_time(kubelet_ca_verifier_verifies[3d]) == 1 or max_over_time(ALERTS{alertname="KubeletCAVerifierStopped",alertstate="firing"}[3d]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A verifier that used to check certificates has stopped. The label `verifier` says which.
          runbook: Run `kubelet-ca doctor --strict`, then see "When verification is undone" in docs/monitoring.md.
      - alert: KubeletCAVerifierUnknown
        expr: >-
          max by (verifier) (kubelet_ca_verifier_unknown) == 1
          and on (verifier)
          (max_over_time(kubelet_ca_verifier_verifies[3d]) or max_over_time(ALERTS{alertname="KubeletCAVerifierUnknown",alertstate="firing"}[3d]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The leader can no longer see whether a verifier checks certificates.
          runbook: Run `kubelet-ca doctor` to see whether its Pods run. The leader's log names a read that fails.
      - alert: KubeletRenewalLate
        expr: max by (source) (kubelet_ca_kubelets_late) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A kubelet should have renewed its certificate by now. The label `source` says what kind of machine it is.
          runbook: The leader's log names the node. If it is a virtual kubelet that never renews, such as Admiralty's, restart its Pod.
      - alert: KubeletCAAgentCertificateExpiring
        expr: kubelet_ca_agent_certificate_expiry_timestamp_seconds - time() < 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A node has no certificate, or one that expires within a day.
          runbook: On the node, run `kubelet-ca-agent status` and `journalctl -u kubelet-ca-agent`.
      - alert: KubeletCAAgentStale
        expr: kubelet_ca_agent_kubelet_current == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A kubelet does not serve the certificate on its disk.
          runbook: On the node, run `kubelet-ca-agent status`, and restart the kubelet.
      - alert: KubeletCARefusals
        # It has the label `source` wherever the machine's source is known.
        expr: >-
          sum by (source, reason) (increase(kubelet_ca_source_refusals_total{reason!~"INSTANCE_NOT_VISIBLE|MACHINE_NOT_LISTED|OVERLOADED"}[30m])) > 0
          or on (reason)
          sum by (reason) (increase(kubelet_ca_refusals_total{door=~"issue|csr",reason!~"INSTANCE_NOT_VISIBLE|MACHINE_NOT_LISTED|RATE_LIMITED|OVERLOADED"}[30m])) > 0
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: Requests for certificates keep being refused.
          runbook: Find the reason in docs/refusals.md, and the caller in the audit log.
      - alert: KubeletCAStuckCSRs
        expr: max(kubelet_ca_csr_oldest_pending_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A kubelet has waited over ten minutes for its certificate.
          runbook: Run `kubelet-ca doctor`, or `kubectl describe csr` for the request's Event.
      - alert: KubeletCAThrottled
        expr: sum by (service) (rate(kubelet_ca_aws_calls_total{outcome="throttled"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: AWS is throttling the servers, so nodes enrol slowly.
          runbook: Find what else uses the account's quota in CloudTrail, or lower limits.stsBudget and limits.ec2Budget.
      - alert: KubeletCAReplicasDisagree
        expr: max(kubelet_ca_keyset_revision) != min(kubelet_ca_keyset_revision) or min(kubelet_ca_keyset_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not follow the keyset.
          runbook: Run `kubelet-ca ca status`, then see "The keyset's store" in docs/runbooks.md.
      - alert: KubeletCAReplicaCannotIssue
        expr: kubelet_ca_part_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot issue. The label `part` says what has failed.
          runbook: Run `kubelet-ca ca status`, or read /readyz on that server, then see "A replica cannot issue" in docs/runbooks.md.
      - alert: KubeletCASourceDown
        expr: min by (source, place) (kubelet_ca_source_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A source of machines does not answer a replica, so its nodes wait, and so do those of weaker sources.
          runbook: Run `kubelet-ca ca status` for the cause, then see "When a source is down" in docs/machines.md.
      - alert: KubeletCAJoinDown
        expr: kubelet_ca_join_blocked == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot sign client certificates that the API server accepts, so no new node joins through it.
          runbook: Run `kubelet-ca doctor` for the cause, then see docs/agent.md.
      - alert: KubeletCANotIssuing
        expr: max(kubelet_ca_can_issue) == 0 or max(kubelet_ca_leader) == 0 or absent(kubelet_ca_can_issue)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica can issue, or none leads, so certificates are not being renewed.
          runbook: Read /readyz on a server, then see docs/runbooks.md.
      - alert: KubeletCAOutputDropped
        expr: increase(kubelet_ca_output_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Nothing reads a server's output, so lines of its log or of the audit log's copy are lost.
          runbook: Check the container runtime or the journal on that host. The audit log's file is still whole.
