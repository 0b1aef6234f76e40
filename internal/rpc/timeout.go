package rpc

import "time"

// AdminTimeout ends a call to AdminService. It leaves time for a gate to probe thousands of kubelets that do not answer.
const AdminTimeout = 10 * time.Minute

// MaxProbes is how many kubelets one ProbeKubelets call takes. Their names and addresses fit in one message.
const MaxProbes = 100

// MaxReason is how many bytes an admin may give as the reason for a change.
const MaxReason = 500

// MaxAuditTerms is how many nodes, events or heads one call about the audit log may name.
const MaxAuditTerms = 32
