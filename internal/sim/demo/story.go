package demo

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/sim/awssim"
	"github.com/kubeletca/kubelet-ca/internal/sim/sandbox"
	"github.com/kubeletca/kubelet-ca/internal/text"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

type report struct {
	Dir       string    `json:"dir"`
	Instances []outcome `json:"instances"`
	// These are set only in the built-in story.
	Before   []verification `json:"before,omitempty"`
	After    []verification `json:"after,omitempty"`
	Impostor *outcome       `json:"impostor,omitempty"`
	// Rotation is not set with the operator's own CA, which the demo has no business cross-signing with.
	Rotation []moment `json:"rotation,omitempty"`
	// These are set only with --keep.
	Server string `json:"server,omitempty"`
	Socket string `json:"socket,omitempty"`

	shortened time.Time
}

type verification struct {
	Host  string `json:"host"`
	Error string `json:"error,omitempty"`
}

// Play enrols the fleet, and reports whether all went as it should.
func (d *Demo) Play(ctx context.Context) (_ term.Report, good bool, err error) {
	r := &report{Dir: d.config.Dir}
	if d.config.Keep {
		r.Server, r.Socket = d.server.Address, d.path("admin.sock")
	}
	roots, err := pkiutil.ReadCertificates(d.path("ca.crt"))
	if err != nil {
		return nil, false, err
	}
	story := d.config.Instances == ""
	if story {
		if r.Before, err = d.verifyEach(ctx, roots, d.instances[:1], kubeletsOwn); err != nil {
			return nil, false, err
		}
	}
	started := time.Now()
	if r.Instances, err = d.enrolAll(ctx); err != nil {
		return nil, false, err
	}
	for _, o := range r.Instances {
		if o.Reason == "" && o.NotAfter.Before(started.Add(d.config.Lifetime-2*time.Second)) {
			r.shortened = o.NotAfter
		}
	}
	good = !slices.ContainsFunc(r.Instances, func(o outcome) bool { return o.Reason != "" })
	if !story || !good {
		return r, good, nil
	}

	if r.After, err = d.verifyEach(ctx, roots, d.instances, d.installed); err != nil {
		return nil, false, err
	}
	// The right role name and a real node's instance ID, from another account.
	creds := d.aws.NewCredentials(awssim.Principal{Account: "999988887777", Role: sandbox.Role, Session: d.instances[0].ID})
	impostor, err := d.enrol(ctx, "impostor", creds)
	r.Impostor = &impostor
	if err == nil && d.throwaway {
		r.Rotation, err = d.rotate(ctx)
	}
	flawless := !slices.ContainsFunc(r.Rotation, func(m moment) bool { return slices.ContainsFunc(m.Kubelets, verification.rejected) })
	return r, r.Before[0].rejected() && !slices.ContainsFunc(r.After, verification.rejected) && impostor.Reason != "" && flawless, err
}

func (v verification) rejected() bool { return v.Error != "" }

// installed is what an instance's kubelet would serve.
func (d *Demo) installed(instance *awssim.Instance) (tls.Certificate, error) {
	return tls.LoadX509KeyPair(d.path(instance.ID, storeLink), d.path(instance.ID, storeLink))
}

func (d *Demo) verifyEach(ctx context.Context, roots []*x509.Certificate, instances []awssim.Instance, served func(*awssim.Instance) (tls.Certificate, error)) ([]verification, error) {
	var results []verification
	for i := range instances {
		cert, err := served(&instances[i])
		if err != nil {
			return nil, err
		}
		result := verification{Host: instances[i].Interfaces[0].IPv4[0].String()}
		if err := handshake(ctx, cert, roots, result.Host); err != nil {
			result.Error = strings.TrimPrefix(err.Error(), "tls: failed to verify certificate: ")
		}
		results = append(results, result)
	}
	return results, nil
}

func (r *report) Print(page *term.Page) {
	page.Linef("The real server and agent, against a simulated AWS on loopback.")
	if r.Before != nil {
		page.Linef("")
		page.Linef("1. A TLS client that trusts the cluster CA meets a self-signed kubelet.")
		printVerifications(page, r.Before)
		page.Linef("")
		page.Linef("2. Nodes prove their IAM identity, and get the names that EC2 has for them.")
	}
	page.Row("INSTANCE", "RESULT", "NAMES OR REASON")
	for _, o := range r.Instances {
		if o.Reason != "" {
			page.Row(o.InstanceID, "refused", o.Reason+": "+o.Message)
		} else {
			page.Row(o.InstanceID, "issued", strings.Join(o.Names, " "))
		}
	}
	if r.Impostor != nil {
		page.Linef("")
		page.Linef("3. The same client meets the kubelets again.")
		printVerifications(page, r.After)
		page.Linef("")
		page.Linef("4. An impostor has the same role name in another account, and names its session after the first node.")
		if r.Impostor.Reason == "" {
			page.Verdictf(false, "   it was given a certificate")
		} else {
			page.Verdictf(false, "   refused, %s: %s", r.Impostor.Reason, r.Impostor.Message)
		}
	}
	printRotation(page, r.Rotation)
	page.Linef("")
	if !r.shortened.IsZero() {
		page.Linef("Warning: the certificates were cut short, because the CA expires at %s.", text.Time(r.shortened))
	}
	page.Linef("The bundle, the certificates and the audit log are in %s", r.Dir)
	if r.Socket != "" {
		page.Linef("The server stays up at %s until Ctrl-C. Try: kubelet-ca --socket %s ca status", r.Server, r.Socket)
	}
}

func printVerifications(page *term.Page, results []verification) {
	for _, v := range results {
		if v.Error == "" {
			page.Verdictf(true, "   %s accepted", v.Host)
		} else {
			page.Verdictf(false, "   %s rejected: %s", v.Host, v.Error)
		}
	}
}
