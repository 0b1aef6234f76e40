// Package serverconfig is the server's configuration. `doctor --preflight` reads it too.
package serverconfig

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/config/settings"
	"github.com/kubeletca/kubelet-ca/internal/machine"
	"github.com/kubeletca/kubelet-ca/internal/policy"
	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
	"github.com/kubeletca/kubelet-ca/internal/provider/clusterapi"
	"github.com/kubeletca/kubelet-ca/internal/provider/ranges"
	"github.com/kubeletca/kubelet-ca/internal/provider/static"
)

// Defaults that the admin CLI shares.
const (
	DefaultSocket    = "/run/kubelet-ca/admin.sock"
	DefaultNamespace = "kube-system"
	// BundleName is the ConfigMap, in the server's namespace, that always holds the bundle under BundleKey.
	BundleName = "kubelet-ca-bundle"
	BundleKey  = "ca.crt"
	// BundlePublishedAt is the ConfigMap's annotation that says when its bundle last changed.
	BundlePublishedAt = "kubelet-ca.internal/published-at"
	// BundleIdentities is its annotation that has the TLS certificates of keyless servers. No verifier mounts an annotation.
	BundleIdentities = "kubelet-ca.internal/identities"
	// ChartConfigName is the ConfigMap in which the chart keeps the servers' config, under ChartConfigKey. No server can change it.
	ChartConfigName = "kubelet-ca-config"
	ChartConfigKey  = "server.yaml"
)

// Config is every setting of kubelet-ca-server.
type Config struct {
	ClusterName string            `key:"clusterName" flag:"cluster-name" help:"the cluster's name, which agents sign into their proofs (required)"`
	NodeRoles   []membership.Role `key:"nodeRoles" flag:"node-role" help:"ARNs of the IAM roles that nodes on AWS have; * in a role's name matches any text. With none, and no machines.aws, the server does not use AWS"`
	CASource    CASource          `key:"caSource" flag:"ca-source" help:"where the first CA of an empty keyset comes from. files: caCert and caKey. generate: a new key. kms: caKMSKey. With none, the server has no key and only approves"`
	CACert      string            `key:"caCert" flag:"ca-cert" help:"that CA's certificate, if it has one; otherwise the cluster CA's, by which the server tells a new cluster"`
	CAKey       string            `key:"caKey" flag:"ca-key" help:"that CA's key, which stays in its file"`
	CAKMSKey    string            `key:"caKMSKey" flag:"ca-kms-key" help:"the ARN of that CA's key in AWS KMS"`
	Lifetime    time.Duration     `key:"lifetime" flag:"lifetime" range:"10s..3650d" long:"true" help:"how long a certificate lasts, from its issue. With less than 28d, a kubelet may renew with only a tenth of it left"`
	Listen      string            `key:"listen" flag:"listen" form:"listen" help:"the gRPC address"`
	HTTPListen  string            `key:"httpListen" flag:"http-listen" form:"listen" help:"the address of /metrics, /healthz and /readyz; empty for none"`
	AdminSocket string            `key:"adminSocket" flag:"admin-socket" help:"the admin Unix socket; empty for none. With another state directory, the default is admin.sock in it"`
	StateDir    string            `key:"stateDir" flag:"state-dir" help:"where the keyset, its cache and the audit log are kept"`
	Kubeconfig  string            `key:"kubeconfig" flag:"kubeconfig" help:"how to reach the Kubernetes API. Unset: the pod's service account, or no API"`
	Namespace   string            `key:"namespace" flag:"namespace" help:"the namespace of the keyset's Secret, the Leases and the bundle's ConfigMap"`
	Replica     string            `key:"replica" help:"this replica's name; the host name by default"`
	Advertise   string            `key:"advertise" help:"the HOST or HOST:PORT at which the admin CLI reaches this replica; found by default"`

	Machines Machines     `key:"machines"`
	Join     Join         `key:"join"`
	Log      settings.Log `key:"log"`
	Audit    Audit        `key:"audit"`
	STS      STS          `key:"sts"`
	Policy   Policy       `key:"policy"`
	CSR      CSR          `key:"csr"`
	Keyset   Keyset       `key:"keyset"`
	Bundle   Bundle       `key:"bundle"`
	Addons   []Addon      `key:"addons" help:"Services to keep a TLS Secret for"`
	Limits   Limits       `key:"limits"`
}

// Machines are the sources of machines, besides the server's own account and region on AWS.
type Machines struct {
	AWS        []membership.Place `key:"aws" help:"further accounts and regions to look in"`
	Static     []static.Entry     `key:"static" help:"machines that are listed one by one"`
	ClusterAPI clusterapi.Config  `key:"clusterAPI"`
	Ranges     []ranges.Range     `key:"ranges" help:"networks in which a node gets the addresses that its Node lists, unless another has them"`
}

// BeyondAWS reports whether any machine is outside AWS. Such a machine asks through the CSR API.
func (m *Machines) BeyondAWS() bool { return len(m.Static)+len(m.Ranges) > 0 || m.ClusterAPI.IsSet() }

// UsesAWS reports whether any machine is on AWS.
func (c *Config) UsesAWS() bool { return len(c.NodeRoles)+len(c.Join.Roles)+len(c.Machines.AWS) > 0 }

// Join lets instances join the cluster with no bootstrap token.
type Join struct {
	Roles     []membership.Role `key:"roles" help:"ARNs of the IAM roles whose instances may join. They count as node roles too. With none, nobody may join"`
	APIServer string            `key:"apiServer" help:"the URL at which a joining node reaches the API server, such as https://api.prod.example:6443"`
	MaxAge    time.Duration     `key:"maxAge" range:"1s..365d" help:"how long an instance has to join, from its latest start"`
	Lifetime  time.Duration     `key:"lifetime" range:"0,10s..3650d" help:"how long the client certificate lasts; Kubernetes issues the next. 0: as lifetime"`
	CACert    string            `key:"caCert" help:"the CA that signs client certificates, which must be one of the API server's client CAs; caCert by default"`
	CAKey     string            `key:"caKey" help:"that CA's key; caKey by default"`
}

// IsOn reports whether anyone may join.
func (j *Join) IsOn() bool { return len(j.Roles) > 0 }

// JoinCA returns the files of the CA that signs client certificates.
func (c *Config) JoinCA() (certFile, keyFile string) {
	return cmp.Or(c.Join.CACert, c.CACert), cmp.Or(c.Join.CAKey, c.CAKey)
}

// CASource is where the first CA comes from.
type CASource string

// The values of caSource.
const (
	FromFiles CASource = "files"
	Generated CASource = "generate"
	FromKMS   CASource = "kms"
	// NoCA leaves the signing to kube-controller-manager.
	NoCA CASource = "none"
)

// Keyless reports whether the server only approves.
func (c *Config) Keyless() bool { return c.CASource == NoCA }

const (
	// approvalLifetime is far longer than an approval may go unsigned, and covers a day with no leader to see the certificate.
	approvalLifetime = 25 * time.Hour
	// othersLifetime is kube-controller-manager's default.
	othersLifetime = 365 * 24 * time.Hour
)

// CountedLifetime is how long a grant counts against a node. An approval counts until its certificate is seen, whose expiry then takes over.
func (c *Config) CountedLifetime() time.Duration {
	if c.Keyless() {
		return approvalLifetime
	}
	return c.Lifetime
}

// CertificateLifetime is how long a node's certificate is likely to last, whoever signs it.
func (c *Config) CertificateLifetime() time.Duration {
	if c.Keyless() {
		return othersLifetime
	}
	return c.Lifetime
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *CASource) UnmarshalText(value []byte) error {
	return settings.Choose(s, value, FromFiles, Generated, FromKMS, NoCA)
}

// Policy says who gets which names.
type Policy struct {
	SourceAddress     policy.SourceAddress `key:"sourceAddress" help:"require: a node must connect from one of its primary addresses. ignore: for NAT, and load balancers that hide the source"`
	ClusterTags       []membership.Tag     `key:"clusterTags" help:"tags that an instance must all have, as KEY or KEY=VALUE. With neither this nor vpcs: kubernetes.io/cluster/NAME"`
	VPCs              []string             `key:"vpcs" help:"VPC IDs, one of which an instance must be in"`
	NodeDomains       []machine.Domain     `key:"nodeDomains" help:"domains that may follow the first label of a node's name, or of one that AWS or Cluster API has for it"`
	NameTag           membership.NameTag   `key:"nameTag"`
	ReservedNames     []policy.Reservation `key:"reservedNames" help:"names, *.suffixes, addresses and CIDRs that no node may have"`
	ServiceCIDRs      []netip.Prefix       `key:"serviceCIDRs" help:"the cluster's Service ranges, besides those that the Kubernetes API reports"`
	HostNetworks      []netip.Prefix       `key:"hostNetworks" help:"networks of hosts that lie within a wider Service range. Those in machines.ranges and the addresses in machines.static count too"`
	APIServerCert     string               `key:"apiServerCert" help:"the API server's certificate, whose names are reserved; read if it exists"`
	FloatingAddresses []netip.Addr         `key:"floatingAddresses" help:"addresses that move between hosts, so that nobody holds them. A host gets one while its source gives it that address. Those in the API server's certificate are only for control-plane hosts"`
}

// Audit says where audit records go.
type Audit struct {
	File   string `key:"file" help:"the audit log; audit.jsonl in the state directory by default"`
	Stdout bool   `key:"stdout" help:"also write audit records to stdout"`

	RotateMegabytes int           `key:"rotateMegabytes" range:"0..1000000" help:"the size at which the log begins a new file; 0 for never"`
	Retention       time.Duration `key:"retention" range:"0,1d..36500d" long:"true" help:"how long rotated files are kept, and then until their last certificate expires; 0 keeps all"`
}

// STS says which further hosts may answer for STS.
type STS struct {
	ExtraHosts []string `key:"extraHosts" help:"further STS hosts that nodes may sign for, such as a VPC endpoint's. The server believes what they answer"`
}

// CSR configures the CSR controller.
type CSR struct {
	Mode            CSRMode                 `key:"mode" help:"observe: only log. issue: never deny. enforce: issue and deny"`
	Workers         int                     `key:"workers" range:"1..1024" help:"requests answered at once; unless it is 1, three times as many are looked up"`
	DenyAfter       time.Duration           `key:"denyAfter" range:"0..1d" help:"how long a source of machines or a pod's status may lag behind a request before it is denied"`
	VirtualKubelets []policy.VirtualKubelet `key:"virtualKubelets" help:"service accounts that run virtual kubelets"`
}

// CSRMode is how much the CSR controller does.
type CSRMode string

// The values of csr.mode.
const (
	Observe CSRMode = "observe"
	Issue   CSRMode = "issue"
	Enforce CSRMode = "enforce"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *CSRMode) UnmarshalText(value []byte) error {
	return settings.Choose(m, value, Observe, Issue, Enforce)
}

// Keyset says where the keyset is stored.
type Keyset struct {
	Store Store `key:"store" help:"directory: for one server. secret: for several"`
}

// Store is a kind of keyset store.
type Store string

// The values of keyset.store.
const (
	Directory Store = "directory"
	Secret    Store = "secret"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Store) UnmarshalText(value []byte) error {
	return settings.Choose(s, value, Directory, Secret)
}

// Bundle says where the trust bundle is published.
type Bundle struct {
	File       string   `key:"file" help:"where each replica writes the bundle; bundle/ca.crt in the state directory by default"`
	Namespaces []string `key:"namespaces" help:"further namespaces that get the ConfigMap kubelet-ca-bundle"`
}

// An Addon is a Service whose certificate the server keeps.
type Addon struct {
	Service    policy.ObjectName `key:"service" help:"NAMESPACE/NAME"`
	Secret     string            `key:"secret" help:"the TLS Secret to keep, in that namespace"`
	APIService string            `key:"apiService" help:"an APIService whose caBundle to keep"`
}

// Limits bound what callers can cost.
type Limits struct {
	PerSourceRate        int `key:"perSourceRate" range:"0..100000" help:"requests per second from one address, with a burst of ten times that. 0: 2, or no limit where policy.sourceAddress is ignore"`
	PerSourceConnections int `key:"perSourceConnections" range:"0..100000" help:"open connections from one address. 0: 16, or no limit where policy.sourceAddress is ignore"`
	Connections          int `key:"connections" range:"1..100000" help:"open connections in all; more wait to be accepted"`
	STSBudget            int `key:"stsBudget" range:"1..100000" help:"STS calls per second in each region, of an account's 600. The live replicas share them evenly"`
	EC2Budget            int `key:"ec2Budget" range:"1..10000" help:"DescribeInstances calls per second in each account and region, of the 20 there. The live replicas share them evenly"`
	EC2Batch             int `key:"ec2Batch" range:"1..200" help:"instances in one DescribeInstances call"`
}

// STS returns the pace of calls to STS. Half a second's worth may go at once.
func (l Limits) STS() provider.Pace {
	return provider.Pace{PerSecond: l.STSBudget, Burst: l.STSBudget/2 + 1}
}

// EC2 returns the pace of calls to EC2. Its burst lets a lone request go at once, and by default is a fifth of the account's.
func (l Limits) EC2() provider.Pace {
	return provider.Pace{PerSecond: l.EC2Budget, Burst: l.EC2Budget * 5 / 2}
}

// Default returns the settings of a kubeadm control-plane host.
func Default() Config {
	return Config{
		CASource:    FromFiles,
		CACert:      "/etc/kubernetes/pki/ca.crt",
		CAKey:       "/etc/kubernetes/pki/ca.key",
		Lifetime:    30 * 24 * time.Hour,
		Listen:      ":8447",
		HTTPListen:  "127.0.0.1:8448",
		AdminSocket: DefaultSocket,
		StateDir:    "/var/lib/kubelet-ca",
		Namespace:   DefaultNamespace,
		Join:        Join{MaxAge: 15 * time.Minute},
		Log:         settings.Log{Format: settings.LogText},
		Audit:       Audit{RotateMegabytes: 100},
		Policy:      Policy{SourceAddress: policy.RequireSource, APIServerCert: "/etc/kubernetes/pki/apiserver.crt"},
		CSR:         CSR{Mode: Enforce, Workers: 64, DenyAfter: 30 * time.Second},
		Keyset:      Keyset{Store: Directory},
		Limits:      Limits{Connections: 320, STSBudget: 550, EC2Budget: 8, EC2Batch: 200},
	}
}

// AuditFile returns the audit log's path.
func (c *Config) AuditFile() string { return c.orInState(c.Audit.File, "audit.jsonl") }

// BundleFile returns the published bundle's path, or "" if there is none. A keyless server's state is on no verifier's host.
func (c *Config) BundleFile() string {
	if c.Keyless() {
		return c.Bundle.File
	}
	return c.orInState(c.Bundle.File, "bundle/ca.crt")
}

// Socket returns the admin socket's path. A server with a state directory of its own must not take another's socket.
func (c *Config) Socket() string {
	if c.AdminSocket == DefaultSocket && filepath.Clean(c.StateDir) != Default().StateDir {
		return filepath.Join(c.StateDir, "admin.sock")
	}
	return c.AdminSocket
}

func (c *Config) orInState(path, name string) string {
	if path != "" {
		return path
	}
	return filepath.Join(c.StateDir, name)
}

// Membership returns the rules for EC2 instances that c describes.
func (c *Config) Membership(region string) *membership.Rules {
	return &membership.Rules{
		Cluster: c.ClusterName, Region: region, Roles: slices.Concat(c.NodeRoles, c.Join.Roles), JoinRoles: c.Join.Roles, Places: c.Machines.AWS,
		ClusterTags: c.Policy.ClusterTags, VPCs: c.Policy.VPCs, NodeDomains: c.Policy.NodeDomains, NameTag: c.Policy.NameTag,
	}
}

// Rules returns the policy that c describes.
func (c *Config) Rules() *policy.Policy {
	rules := &policy.Policy{
		Cluster: c.ClusterName, Lifetime: c.CountedLifetime(), VirtualKubelets: c.CSR.VirtualKubelets,
		JoinWithin: c.Join.MaxAge, ClientLifetime: cmp.Or(c.Join.Lifetime, c.Lifetime),
		SourceAddress: c.Policy.SourceAddress, ReservedNames: c.Policy.ReservedNames, ServiceCIDRs: c.Policy.ServiceCIDRs, HostNetworks: c.hostNetworks(),
	}
	for _, addr := range c.Policy.FloatingAddresses {
		rules.FloatingAddresses = append(rules.FloatingAddresses, addr.Unmap())
	}
	for _, addon := range c.Addons {
		rules.Addons = append(rules.Addons, addon.Service)
	}
	return rules
}

func (c *Config) hostNetworks() []netip.Prefix {
	networks := slices.Clone(c.Policy.HostNetworks)
	for _, r := range c.Machines.Ranges {
		networks = append(networks, r.CIDRs...)
	}
	for _, entry := range c.Machines.Static {
		for _, addr := range entry.Addresses {
			networks = append(networks, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		}
	}
	return networks
}

// PolicyHash differs between servers of one release that would decide a request differently.
func (c *Config) PolicyHash() string {
	rules := fmt.Appendln(nil, c.ClusterName, c.NodeRoles, c.CountedLifetime(), c.Machines, c.Join, c.Policy,
		c.CSR.Mode, c.CSR.VirtualKubelets, c.STS, c.Keyset, c.Addons)
	sum := sha256.Sum256(rules)
	return hex.EncodeToString(sum[:6])
}
