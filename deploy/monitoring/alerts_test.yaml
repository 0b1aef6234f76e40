# promtool test rules alerts_test.yaml. Each alert is silent at the first time, and fires at the second.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_ca_expiry_timestamp_seconds{id="a",state="active"}', values: '7776600x60'}
      - {series: 'kubelet_ca_ca_expiry_timestamp_seconds{id="b",state="previous"}', values: '1x60'}
    alert_rule_test:
      - {alertname: KubeletCAExpiring, eval_time: 20m, exp_alerts: []}
      - alertname: KubeletCAExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, id: a}
            exp_annotations:
              summary: The CA that signs kubelet certificates expires within 90 days.
              runbook: Run `kubelet-ca ca rotate`. By ordinary renewal it takes one certificate lifetime. If the servers only approve, renew the cluster CA instead.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_cross_certificate_expiry_timestamp_seconds{id="a",state="retired"}', values: '7776600x60'}
      - {series: 'kubelet_ca_cross_certificate_expiry_timestamp_seconds{id="b",state="retired"}', values: '99999999x60'}
    alert_rule_test:
      - {alertname: KubeletCACrossCertificateExpiring, eval_time: 20m, exp_alerts: []}
      - alertname: KubeletCACrossCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, id: a}
            exp_annotations:
              summary: Within 90 days, verifiers and new nodes that trust only an older CA will stop working.
              runbook: Give them the current bundle, then retire and forget that CA. See "A long history" in docs/rotation.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_kubelets_late{source="aws",overdue="false"}', values: '1x20 0x40'}
      - {series: 'kubelet_ca_kubelets_late{source="aws",overdue="true"}', values: '0x20 1x40'}
    alert_rule_test:
      - {alertname: KubeletCertificateExpiring, eval_time: 30m, exp_alerts: []}
      - alertname: KubeletCertificateExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, source: aws}
            exp_annotations:
              summary: A kubelet has not renewed its certificate, which is nearly or already expired.
              runbook: Run `kubelet-ca doctor`. It names the node, and why its request waits.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_agent_certificate_expiry_timestamp_seconds{instance="n"}', values: '87000x60'}
    alert_rule_test:
      - {alertname: KubeletCAAgentCertificateExpiring, eval_time: 20m, exp_alerts: []}
      - alertname: KubeletCAAgentCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n}
            exp_annotations:
              summary: A node has no certificate, or one that expires within a day.
              runbook: On the node, run `kubelet-ca-agent status` and `journalctl -u kubelet-ca-agent`.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_refusals_total{door="issue",reason="ROLE_NOT_ALLOWED"}', values: '0+1x60'}
      - {series: 'kubelet_ca_refusals_total{door="issue",reason="INSTANCE_NOT_VISIBLE"}', values: '0+1x60'}
      - {series: 'kubelet_ca_refusals_total{door="csr",reason="SAN_NOT_BACKED"}', values: '0 1x59'}
      - {series: 'kubelet_ca_refusals_total{door="csr",reason="ADDRESS_HELD"}', values: '0+1x60'}
      - {series: 'kubelet_ca_source_refusals_total{source="ranges",reason="ADDRESS_HELD"}', values: '0+1x60'}
    alert_rule_test:
      - {alertname: KubeletCARefusals, eval_time: 30m, exp_alerts: []}
      - alertname: KubeletCARefusals
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, reason: ADDRESS_HELD, source: ranges}
            exp_annotations:
              summary: Requests for certificates keep being refused.
              runbook: Find the reason in docs/refusals.md, and the caller in the audit log.
          - exp_labels: {severity: warning, reason: ROLE_NOT_ALLOWED}
            exp_annotations:
              summary: Requests for certificates keep being refused.
              runbook: Find the reason in docs/refusals.md, and the caller in the audit log.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_csr_oldest_pending_seconds', values: '0+60x60'}
    alert_rule_test:
      - {alertname: KubeletCAStuckCSRs, eval_time: 12m, exp_alerts: []}
      - alertname: KubeletCAStuckCSRs
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A kubelet has waited over ten minutes for its certificate.
              runbook: Run `kubelet-ca doctor`, or `kubectl describe csr` for the request's Event.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_aws_calls_total{service="ec2",outcome="throttled"}', values: '0x20 0+60x40'}
      - {series: 'kubelet_ca_aws_calls_total{service="sts",outcome="ok"}', values: '0+600x60'}
    alert_rule_test:
      - {alertname: KubeletCAThrottled, eval_time: 25m, exp_alerts: []}
      - alertname: KubeletCAThrottled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, service: ec2}
            exp_annotations:
              summary: AWS is throttling the servers, so nodes enrol slowly.
              runbook: Find what else uses the account's quota in CloudTrail, or lower limits.stsBudget and limits.ec2Budget.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_keyset_revision{instance="a"}', values: '1x20 2x40'}
      - {series: 'kubelet_ca_keyset_revision{instance="b"}', values: '1x60'}
    alert_rule_test:
      - {alertname: KubeletCAReplicasDisagree, eval_time: 22m, exp_alerts: []}
      - alertname: KubeletCAReplicasDisagree
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A replica does not follow the keyset.
              runbook: Run `kubelet-ca ca status`, then see "The keyset's store" in docs/runbooks.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_keyset_store_up{instance="a"}', values: '1x20 0x40'}
    alert_rule_test:
      - {alertname: KubeletCAReplicasDisagree, eval_time: 22m, exp_alerts: []}
      - alertname: KubeletCAReplicasDisagree
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A replica does not follow the keyset.
              runbook: Run `kubelet-ca ca status`, then see "The keyset's store" in docs/runbooks.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_can_issue{instance="a"}', values: '0x60'}
      - {series: 'kubelet_ca_can_issue{instance="b"}', values: '1x20 0x40'}
    alert_rule_test:
      - {alertname: KubeletCANotIssuing, eval_time: 22m, exp_alerts: []}
      - alertname: KubeletCANotIssuing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica can issue, or none leads, so certificates are not being renewed.
              runbook: Read /readyz on a server, then see docs/runbooks.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_can_issue', values: '1x60'}
      - {series: 'kubelet_ca_leader', values: '1x20 0x40'}
    alert_rule_test:
      - {alertname: KubeletCANotIssuing, eval_time: 22m, exp_alerts: []}
      - alertname: KubeletCANotIssuing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica can issue, or none leads, so certificates are not being renewed.
              runbook: Read /readyz on a server, then see docs/runbooks.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_agent_kubelet_current', values: '1x10 0x50'}
    alert_rule_test:
      - {alertname: KubeletCAAgentStale, eval_time: 30m, exp_alerts: []}
      - alertname: KubeletCAAgentStale
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A kubelet does not serve the certificate on its disk.
              runbook: On the node, run `kubelet-ca-agent status`, and restart the kubelet.
  # In an outage of AWS the replicas stay ready.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_ready{instance="a"}', values: '1x60'}
      - {series: 'kubelet_ca_can_issue{instance="a"}', values: '1x20 0x40'}
      - {series: 'kubelet_ca_part_up{instance="a",part="inventory"}', values: '1x20 0x40'}
    alert_rule_test:
      - {alertname: KubeletCANotIssuing, eval_time: 22m, exp_alerts: []}
      - {alertname: KubeletCAReplicaCannotIssue, eval_time: 22m, exp_alerts: []}
      - alertname: KubeletCANotIssuing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica can issue, or none leads, so certificates are not being renewed.
              runbook: Read /readyz on a server, then see docs/runbooks.md.
      - alertname: KubeletCAReplicaCannotIssue
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, part: inventory}
            exp_annotations:
              summary: A replica cannot issue. The label `part` says what has failed.
              runbook: Run `kubelet-ca ca status`, or read /readyz on that server, then see "A replica cannot issue" in docs/runbooks.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_output_dropped_total{stream="audit"}', values: '0x20 7x40'}
    alert_rule_test:
      - {alertname: KubeletCAOutputDropped, eval_time: 19m, exp_alerts: []}
      - alertname: KubeletCAOutputDropped
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning, stream: audit}
            exp_annotations:
              summary: Nothing reads a server's output, so lines of its log or of the audit log's copy are lost.
              runbook: Check the container runtime or the journal on that host. The audit log's file is still whole.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_kubelets_late{source="virtualKubelets",overdue="false"}', values: '1x60'}
      - {series: 'kubelet_ca_kubelets_late{source="aws",overdue="false"}', values: '0x60'}
    alert_rule_test:
      - {alertname: KubeletRenewalLate, eval_time: 20m, exp_alerts: []}
      - alertname: KubeletRenewalLate
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, source: virtualKubelets}
            exp_annotations:
              summary: A kubelet should have renewed its certificate by now. The label `source` says what kind of machine it is.
              runbook: The leader's log names the node. If it is a virtual kubelet that never renews, such as Admiralty's, restart its Pod.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_source_up{source="aws",place="us-west-2"}', values: '1x60'}
      - {series: 'kubelet_ca_source_up{source="aws",place="444455556666/eu-west-1"}', values: '0x60'}
    alert_rule_test:
      - {alertname: KubeletCASourceDown, eval_time: 2m, exp_alerts: []}
      - alertname: KubeletCASourceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, source: aws, place: 444455556666/eu-west-1}
            exp_annotations:
              summary: A source of machines does not answer a replica, so its nodes wait, and so do those of weaker sources.
              runbook: Run `kubelet-ca ca status` for the cause, then see "When a source is down" in docs/machines.md.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_kubelets{verdict="ok"}', values: '9x60'}
      - {series: 'kubelet_ca_kubelets{verdict="unreachable"}', values: '1x60'}
      - {series: 'kubelet_ca_kubelets{verdict="unknown-ca"}', values: '0x60'}
      - {series: 'kubelet_ca_kubelets{verdict="self-signed"}', values: '1x60'}
    alert_rule_test:
      - {alertname: KubeletNotVerified, eval_time: 20m, exp_alerts: []}
      - alertname: KubeletNotVerified
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, verdict: self-signed}
            exp_annotations:
              summary: A kubelet serves a certificate that does not verify. The label `verdict` says why.
              runbook: Run `kubelet-ca doctor`. For a kubelet that signs its own, run `kubelet-ca enable`.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_join_blocked{instance="a"}', values: '0x60'}
      - {series: 'kubelet_ca_join_blocked{instance="b"}', values: '1x60'}
    alert_rule_test:
      - {alertname: KubeletCAJoinDown, eval_time: 2m, exp_alerts: []}
      - alertname: KubeletCAJoinDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: A replica cannot sign client certificates that the API server accepts, so no new node joins through it.
              runbook: Run `kubelet-ca doctor` for the cause, then see docs/agent.md.
  # metrics-server stops at 10m, and nobody leads from 30m to 33m. The APIService never verified. kube-apiserver stops, and is mended at 50m.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_verifier_verifies{instance="a",verifier="metrics-server"}', values: '1x9 0x19 stale'}
      - {series: 'kubelet_ca_verifier_verifies{instance="b",verifier="metrics-server"}', values: '_x33 0x4500'}
      - {series: 'kubelet_ca_verifier_verifies{instance="a",verifier="kube-apiserver"}', values: '1x29 stale'}
      - {series: 'kubelet_ca_verifier_verifies{instance="b",verifier="kube-apiserver"}', values: '_x33 0x16 1x60'}
      - {series: 'kubelet_ca_verifier_verifies{instance="b",verifier="apiservice"}', values: '0x100'}
    alert_rule_test:
      - {alertname: KubeletCAVerifierStopped, eval_time: 15m, exp_alerts: []}
      - alertname: KubeletCAVerifierStopped
        eval_time: 25m
        exp_alerts:
          - &metrics-server
            exp_labels: {severity: warning, verifier: metrics-server}
            exp_annotations: &stopped
              summary: A verifier that used to check certificates has stopped. The label `verifier` says which.
              runbook: Run `kubelet-ca doctor --strict`, then see "When verification is undone" in docs/monitoring.md.
      - {alertname: KubeletCAVerifierStopped, eval_time: 31m, exp_alerts: [*metrics-server]}
      - alertname: KubeletCAVerifierStopped
        eval_time: 45m
        exp_alerts: [*metrics-server, {exp_labels: {severity: warning, verifier: kube-apiserver}, exp_annotations: *stopped}]
      - {alertname: KubeletCAVerifierStopped, eval_time: 51m, exp_alerts: [*metrics-server]}
      - {alertname: KubeletCAVerifierStopped, eval_time: 3d2h, exp_alerts: [*metrics-server]}
  # This kube-apiserver has never had a Pod.
  - interval: 1m
    input_series:
      - {series: 'kubelet_ca_verifier_verifies{verifier="metrics-server"}', values: '1x60'}
      - {series: 'kubelet_ca_verifier_unknown{verifier="metrics-server"}', values: '0x4 1x60'}
      - {series: 'kubelet_ca_verifier_unknown{verifier="kube-apiserver"}', values: '1x60'}
    alert_rule_test:
      - {alertname: KubeletCAVerifierUnknown, eval_time: 30m, exp_alerts: []}
      - alertname: KubeletCAVerifierUnknown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, verifier: metrics-server}
            exp_annotations:
              summary: The leader can no longer see whether a verifier checks certificates.
              runbook: Run `kubelet-ca doctor` to see whether its Pods run. The leader's log names a read that fails.
