package admincmd

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeletca/kubelet-ca/internal/cli/rotate"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

type statusReport struct {
	Cluster  string          `json:"cluster"`
	Revision uint64          `json:"revision"`
	Store    string          `json:"store"`
	CAs      []caReport      `json:"cas"`
	Replicas []replicaReport `json:"replicas"`
	Allowed  []orderReport   `json:"allowed"`
	Denied   []orderReport   `json:"denied"`
	Reissue  *reissueReport  `json:"reissue,omitempty"`
	Request  *requestReport  `json:"pendingRequest,omitempty"`
	Warnings []string        `json:"warnings"`
	Errors   []string        `json:"errors"`
	NextStep string          `json:"nextStep"`
	Keyless  bool            `json:"keyless,omitempty"`
}

type requestReport struct {
	Key       string    `json:"key"`
	CreatedAt time.Time `json:"createdAt"`
}

type caReport struct {
	ID            string    `json:"id"`
	State         string    `json:"state"`
	Since         time.Time `json:"since"`
	Subject       string    `json:"subject"`
	NotAfter      time.Time `json:"notAfter"`
	Key           string    `json:"key"`
	Pin           string    `json:"pin"`
	CrossSignedBy []string  `json:"crossSignedBy"`
}

type replicaReport struct {
	Name     string   `json:"name"`
	Address  string   `json:"address"`
	Version  string   `json:"version"`
	Revision uint64   `json:"revision"`
	CanSign  []string `json:"canSign"`
	Problems []string `json:"problems"`
	CanIssue bool     `json:"canIssue"`
}

type orderReport struct {
	Node  string    `json:"node"`
	By    string    `json:"by"`
	Until time.Time `json:"until,omitzero"`
}

type reissueReport struct {
	ID              string    `json:"id"`
	Nodes           []string  `json:"nodes,omitempty"`
	StartedAt       time.Time `json:"startedAt"`
	EndsAt          time.Time `json:"endsAt"`
	RestartKubelets bool      `json:"restartKubelets"`
	Done            uint32    `json:"done"`
	Failed          []string  `json:"failed,omitempty"`
	Halted          string    `json:"halted,omitempty"`
}

func caStatus() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show the CAs, the replicas, the orders and the next step", Args: cobra.NoArgs}
	output := term.AddOutput(cmd)
	cmd.RunE = withAdmin(func(cmd *cobra.Command, _ []string, admin pb.AdminServiceClient) error {
		response, err := admin.GetStatus(cmd.Context(), &pb.GetStatusRequest{})
		if err != nil {
			return err
		}
		report, err := statusOf(response)
		if err != nil {
			return err
		}
		troubled := slices.ContainsFunc(report.Replicas, func(r replicaReport) bool { return len(r.Problems) > 0 })
		return output.WriteVerdict(cmd.OutOrStdout(), report, !troubled && len(report.Errors) == 0)
	})
	return cmd
}

// listOf makes an empty list [] in JSON, not null.
func listOf(items []string) []string { return append([]string{}, items...) }

func statusOf(s *pb.GetStatusResponse) (*statusReport, error) {
	r := &statusReport{
		Cluster: s.GetClusterName(), Revision: s.GetRevision(), Store: s.GetStore(), CAs: []caReport{},
		Allowed: ordersOf(s.GetAllowed()), Denied: ordersOf(s.GetDenied()), NextStep: rotate.NextStep(s), Warnings: listOf(s.GetWarnings()),
		Errors: slices.DeleteFunc([]string{s.GetStoreError(), s.GetReplicasError()}, func(e string) bool { return e == "" }),
	}
	if r.Keyless = s.GetKeyless(); r.Keyless && r.NextStep != "" {
		r.NextStep = "kubelet-ca ca retire, once no kubelet serves a certificate of the cluster's old CA"
	}
	for _, ca := range s.GetCas() {
		cert, err := x509.ParseCertificate(ca.GetCertificate())
		if err != nil {
			return nil, fmt.Errorf("the certificate of CA %s: %w", ca.GetId(), err)
		}
		r.CAs = append(r.CAs, caReport{
			ID: ca.GetId(), State: enumWord(ca.GetState().String()), Since: ca.GetStateChangedAt().AsTime(), Subject: probe.Name(cert.Subject),
			NotAfter: ca.GetNotAfter().AsTime(), Key: ca.GetKey(), Pin: pkiutil.PinOf(cert).String(), CrossSignedBy: listOf(ca.GetCrossSignedBy()),
		})
	}
	for _, replica := range s.GetReplicas() {
		r.Replicas = append(r.Replicas, replicaReport{
			Name: replica.GetName(), Address: replica.GetAddress(), Version: replica.GetVersion(), Revision: replica.GetRevision(),
			CanSign: listOf(replica.GetUsableCaIds()), Problems: listOf(replica.GetProblems()), CanIssue: replica.GetCanIssue(),
		})
	}
	if p := s.GetPendingRequest(); p != nil {
		r.Request = &requestReport{Key: p.GetKey(), CreatedAt: p.GetCreatedAt().AsTime()}
		r.NextStep = cmp.Or(r.NextStep, "kubelet-ca ca stage --cert FILE")
	}
	troubled := slices.ContainsFunc(r.Replicas, func(replica replicaReport) bool { return len(replica.Problems) > 0 })
	if s.GetStoreError() != "" && s.GetRevision() > 0 {
		r.NextStep = "if the store was lost, kubelet-ca keyset backup FILE, then kubelet-ca keyset restore FILE"
	} else if r.NextStep == "" && (troubled || len(r.Errors) > 0) {
		r.NextStep = "kubelet-ca doctor"
	}
	if o := s.GetReissue(); o != nil {
		r.Reissue = &reissueReport{
			ID: o.GetId(), Nodes: o.GetNodes(), StartedAt: o.GetStartedAt().AsTime(), EndsAt: o.GetStartedAt().AsTime().Add(o.GetWithin().AsDuration()),
			RestartKubelets: o.GetRestartKubelets(), Done: o.GetDone(), Failed: o.GetFailed(), Halted: o.GetHalted(),
		}
	}
	return r, nil
}

func ordersOf(orders []*pb.NodeOrder) []orderReport {
	reports := make([]orderReport, len(orders))
	for i, order := range orders {
		reports[i] = orderReport{Node: order.GetNode(), By: order.GetBy()}
		if order.GetUntil() != nil {
			reports[i].Until = order.GetUntil().AsTime()
		}
	}
	return reports
}

func (r *statusReport) Print(page *term.Page) {
	now := time.Now()
	page.Linef("Cluster %s, keyset revision %d, in %s", r.Cluster, r.Revision, r.Store)
	for _, problem := range r.Errors {
		page.Verdictf(false, "Error: %s", problem)
	}
	page.Linef("")
	page.Row("ACTIVE", "CA", "STATE", "SUBJECT", "EXPIRES", "KEY", "CROSS-SIGNED BY")
	for _, ca := range r.CAs {
		mark := ""
		if ca.State == "active" {
			mark = "*"
		}
		page.Row(mark, ca.ID, ca.State, ca.Subject, text.When(ca.NotAfter, now), ca.Key, strings.Join(ca.CrossSignedBy, ","))
	}
	page.Linef("")
	page.Row("REPLICA", "ADDRESS", "VERSION", "REVISION", "CAN SIGN", "CAN ISSUE", "PROBLEMS")
	for _, replica := range r.Replicas {
		canIssue := "no"
		if replica.CanIssue {
			canIssue = "yes"
		}
		page.Row(replica.Name, replica.Address, replica.Version, strconv.FormatUint(replica.Revision, 10),
			cmp.Or(strings.Join(replica.CanSign, ","), "none"), canIssue, cmp.Or(strings.Join(replica.Problems, "; "), "none"))
	}
	page.Linef("")
	for _, order := range r.Allowed {
		page.Linef("Allowed without a key proof: %s, until %s, by %s", order.Node, text.When(order.Until, now), order.By)
	}
	for _, order := range r.Denied {
		page.Linef("Denied: %s, by %s", order.Node, order.By)
	}
	if o := r.Reissue; o != nil {
		page.Linef("Reissue order %s, for %s until %s: %d done, %d failed", o.ID, cmp.Or(text.List(o.Nodes, 5), "all nodes"), text.Time(o.EndsAt), o.Done, len(o.Failed))
		if o.Halted != "" {
			page.Verdictf(false, "It was halted: %s", o.Halted)
		}
	}
	if r.Request != nil {
		page.Linef("Pending request, made at %s, with the key %s. `kubelet-ca ca csr` prints it for your CA to sign.", text.When(r.Request.CreatedAt, now), r.Request.Key)
	}
	for _, warning := range r.Warnings {
		page.Linef("Warning: %s.", warning)
	}
	idle := "nothing. `kubelet-ca ca rotate` starts a rotation"
	if r.Keyless {
		idle = "nothing. The servers only approve, and kube-controller-manager signs"
	}
	page.Linef("Next: %s", cmp.Or(r.NextStep, idle))
}
