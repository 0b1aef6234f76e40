package refusal

import (
	"slices"
	"time"
)

// A Reason is the stable name of one kind of refusal.
type Reason string

// The reasons, in the order of the checks. docs/refusals.md is generated from their table.
const (
	RateLimited          Reason = "RATE_LIMITED"
	Overloaded           Reason = "OVERLOADED"
	BadRequest           Reason = "BAD_REQUEST"
	ClockSkew            Reason = "CLOCK_SKEW"
	BadCSR               Reason = "BAD_CSR"
	WeakKey              Reason = "WEAK_KEY"
	UsageNotAllowed      Reason = "USAGE_NOT_ALLOWED"
	STSHostNotAllowed    Reason = "STS_HOST_NOT_ALLOWED"
	ProofRejected        Reason = "PROOF_REJECTED"
	CredentialsExpired   Reason = "CREDENTIALS_EXPIRED"
	STSUnavailable       Reason = "STS_UNAVAILABLE"
	RoleNotAllowed       Reason = "ROLE_NOT_ALLOWED"
	NotAnInstance        Reason = "NOT_AN_INSTANCE"
	EC2Unavailable       Reason = "EC2_UNAVAILABLE"
	InstanceNotVisible   Reason = "INSTANCE_NOT_VISIBLE"
	InstanceNotRunning   Reason = "INSTANCE_NOT_RUNNING"
	NotInCluster         Reason = "INSTANCE_NOT_IN_CLUSTER"
	InventoryUnavailable Reason = "INVENTORY_UNAVAILABLE"
	MachineNotListed     Reason = "MACHINE_NOT_LISTED"
	SourceMismatch       Reason = "SOURCE_ADDRESS_MISMATCH"
	NodeDenied           Reason = "NODE_DENIED"
	ClusterUnavailable   Reason = "KUBERNETES_UNAVAILABLE"
	KeyProofRequired     Reason = "KEY_PROOF_REQUIRED"
	AlreadyJoined        Reason = "ALREADY_JOINED"
	InstanceTooOld       Reason = "INSTANCE_TOO_OLD"
	NodeNameInUse        Reason = "NODE_NAME_IN_USE"
	RequesterMismatch    Reason = "REQUESTER_MISMATCH"
	NodeNameNotBacked    Reason = "NODE_NAME_NOT_BACKED"
	SANNotBacked         Reason = "SAN_NOT_BACKED"
	NameReserved         Reason = "NAME_RESERVED"
	TooManyAddresses     Reason = "TOO_MANY_ADDRESSES"
	AddressHeld          Reason = "ADDRESS_HELD"
	AddressContested     Reason = "ADDRESS_CONTESTED"
	PodNotLive           Reason = "POD_NOT_LIVE"
	SignerUnavailable    Reason = "SIGNER_UNAVAILABLE"
	AuditUnavailable     Reason = "AUDIT_UNAVAILABLE"
	Cancelled            Reason = "CANCELLED"
	Internal             Reason = "INTERNAL"

	Unauthenticated   Reason = "UNAUTHENTICATED"
	NotAdmin          Reason = "NOT_ADMIN"
	StepNotPossible   Reason = "STEP_NOT_POSSIBLE"
	GateClosed        Reason = "GATE_CLOSED"
	KeysetConflict    Reason = "KEYSET_CONFLICT"
	KeysetUnavailable Reason = "KEYSET_UNAVAILABLE"
	NoCA              Reason = "NO_CA"
)

// A Code is the name of the gRPC status code that a refusal is sent with.
type Code string

const (
	aborted            Code = "Aborted"
	failedPrecondition Code = "FailedPrecondition"
	internal           Code = "Internal"
	invalidArgument    Code = "InvalidArgument"
	permissionDenied   Code = "PermissionDenied"
	resourceExhausted  Code = "ResourceExhausted"
	unauthenticated    Code = "Unauthenticated"
	unavailable        Code = "Unavailable"
)

// An Entry says how one reason reaches a caller.
type Entry struct {
	Reason Reason
	Code   Code
	// Retry is how long to wait first. Zero means that waiting does not help.
	Retry time.Duration
	// Advice is the sentence that says what to do.
	Advice string
}

// Table returns every reason.
func Table() []Entry { return slices.Clone(table) }

var table = []Entry{
	{RateLimited, resourceExhausted, time.Second, "Wait. If many nodes share one address, raise limits.perSourceRate."},
	{Overloaded, resourceExhausted, 2 * time.Second, "Wait; the server is pacing itself to stay inside AWS's quotas."},
	{BadRequest, invalidArgument, 0, "Correct the request."},
	{ClockSkew, unauthenticated, 5 * time.Second, "Synchronise the clocks of the node and the server."},
	{BadCSR, invalidArgument, 0, "Send a PKCS#10 request that is signed by its own key."},
	{WeakKey, invalidArgument, 0, "Use a P-256 key, or RSA of 2048 bits or more."},
	{UsageNotAllowed, permissionDenied, 0, "Ask for a TLS server certificate only."},
	{STSHostNotAllowed, permissionDenied, 0, "Sign for the STS endpoint of the cluster's region, or list the host in sts.extraHosts."},
	{ProofRejected, unauthenticated, 0, "The likely causes are a --cluster-name that differs from the server's, and bad AWS credentials."},
	{CredentialsExpired, unauthenticated, 5 * time.Second, "Refresh the node's AWS credentials."},
	{STSUnavailable, unavailable, time.Second, "Wait. If it lasts, check the server's route to STS; its log has the cause."},
	{RoleNotAllowed, permissionDenied, 0, "Give the instance a node role, or add its role to the server's --node-role."},
	{NotAnInstance, permissionDenied, 0, "Use the credentials that EC2 gives the instance through its instance profile."},
	{EC2Unavailable, unavailable, 2 * time.Second, "Wait. If it lasts, check that the server may call ec2:DescribeInstances; its log has the cause."},
	{InstanceNotVisible, unavailable, 2 * time.Second, "Wait; EC2 can take minutes to show a new instance. An instance in another account or region than the server's needs an entry in machines.aws."},
	{InstanceNotRunning, permissionDenied, 0, "Only pending and running instances get certificates."},
	{NotInCluster, permissionDenied, 0, "Tag the instance for the cluster in its launch template, or change policy.clusterTags or policy.vpcs."},
	{InventoryUnavailable, unavailable, 2 * time.Second, "Wait. If it lasts, check the server's access to the management cluster, or to DNS; its log has the cause."},
	{MachineNotListed, unavailable, 2 * time.Second, "Wait. If it lasts, check that the node has the name that its source of machines knows it by."},
	{SourceMismatch, permissionDenied, 0, "Connect from the instance itself. Behind NAT, or a load balancer that hides the source, set policy.sourceAddress to ignore."},
	{NodeDenied, permissionDenied, 0, "An operator can undo this with `kubelet-ca nodes allow`."},
	{ClusterUnavailable, unavailable, 2 * time.Second, "Wait. If it lasts, check the server's kubeconfig and RBAC; its log has the cause."},
	{KeyProofRequired, failedPrecondition, 10 * time.Second, "Run the agent as root, so that it can read the kubelet's keys. If they are lost, an operator can run `kubelet-ca nodes allow NODE --for 1h`, which gives it one certificate."},
	{AlreadyJoined, permissionDenied, 0, "Replace the instance, or have an operator run `kubelet-ca nodes allow NODE --rejoin`."},
	{InstanceTooOld, permissionDenied, 0, "Replace the instance, or have an operator run `kubelet-ca nodes allow NODE --rejoin`. If new instances are this slow, raise join.maxAge."},
	{NodeNameInUse, failedPrecondition, 5 * time.Second, "Wait. If that Node's machine is gone, delete the Node."},
	{RequesterMismatch, permissionDenied, 0, "A requester may ask only for its own node name."},
	{NodeNameNotBacked, permissionDenied, 0, "Give the node one of its machine's names, or allow its domain in policy.nodeDomains."},
	{SANNotBacked, permissionDenied, 0, "Ask only for the node's own names and addresses; a kubelet's come from its Node's status.addresses."},
	{NameReserved, permissionDenied, 0, "No node gets this name or address. Rename or readdress the node."},
	{TooManyAddresses, permissionDenied, 0, "Give the kubelet --node-ip, so that its Node lists fewer, or list the machine in machines.static."},
	{AddressHeld, failedPrecondition, 5 * time.Second, "Wait for the holder to stop listing it. If that machine is gone, delete its Node."},
	{AddressContested, failedPrecondition, 5 * time.Second, "Wait for one of them to stop listing it. If the other is gone, delete its Node; if it lies, run `kubelet-ca nodes deny` on it."},
	{PodNotLive, permissionDenied, 0, "File the request with the projected token of the running virtual kubelet's pod."},
	{SignerUnavailable, unavailable, 2 * time.Second, "An operator should run `kubelet-ca ca status`."},
	{AuditUnavailable, unavailable, 2 * time.Second, "An operator should free space for the server's audit log; issuance then resumes by itself."},
	{Cancelled, unavailable, time.Second, "Ask again. If an agent keeps leaving early, see what ends it, or what the server waits for."},
	{Internal, internal, 5 * time.Second, "The server's log has the cause, under the request ID."},
	{Unauthenticated, unauthenticated, 0, "Use the admin socket, or a kubeconfig that the cluster accepts."},
	{NotAdmin, permissionDenied, 0, "Ask for the ClusterRole kubelet-ca-viewer or kubelet-ca-admin. A node is never an admin."},
	{StepNotPossible, failedPrecondition, 0, "`kubelet-ca ca status` shows the state and the next step."},
	{GateClosed, failedPrecondition, 0, "Clear what is listed. A command that has the flag --force can also override the gate."},
	{KeysetConflict, aborted, 0, "Look at `kubelet-ca ca status`, and run the command again if it still applies."},
	{KeysetUnavailable, unavailable, 2 * time.Second, "Repair the keyset's store; docs/runbooks.md has the steps."},
	{NoCA, failedPrecondition, 0, "Give the servers a CA; docs/approve-only.md has the steps."},
}
