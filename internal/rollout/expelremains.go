package rollout

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/audit"
	"github.com/kubeletca/kubelet-ca/internal/cli/term"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/kube/fleet"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

// addReach puts what Pods give the node in the ban's list.
func (e *expelling) addReach(ctx context.Context, pods []corev1.Pod) error {
	if len(pods) > 0 {
		e.ban.Reopen()
	}
	reached, err := ban.Reach(ctx, e.Client, pods)
	e.ban.Add(reached...)
	return err
}

// saveReach comes before any deletion, since nothing says what a Pod had once it is gone.
func (e *expelling) saveReach(ctx context.Context) (pods []corev1.Pod, _ error) {
	pods, err := ban.PodsOn(ctx, e.Client, e.Node)
	if err != nil || len(pods) == 0 {
		return nil, err
	}
	brief, cancel := context.WithTimeout(ctx, expelPatience/3)
	defer cancel()
	if e.addReach(brief, pods) != nil {
		e.exposedMore("some of its Pods' PersistentVolumes could not be read, so their Secrets are not listed")
	}
	return pods, ban.Put(ctx, e.Client, e.ban)
}

func (e *expelling) exposedMore(what string) {
	e.ban.Add(audit.Exposure{Kind: audit.ExposedMore, Name: what})
}

// doubt says once why this run's list may be short. Another run may do better.
func (e *expelling) doubt(format string, args ...any) {
	if said := fmt.Sprintf(format, args...); !slices.Contains(e.plan.Open, said) {
		e.plan.Open = append(e.plan.Open, said)
	}
}

const signedByKubernetes = "any that Kubernetes signed"

// unrecordedCertificates stands for those that kube-controller-manager signed, of which Kubernetes keeps no list.
func (e *expelling) unrecordedCertificates(ctx context.Context) audit.Exposure {
	const margin = time.Hour // for the ban to bite, and for clocks
	longest := 365 * 24 * time.Hour
	managers, _ := fleet.FindPrograms(ctx, e.Client, e.Dynamic, fleet.ControllerManager) // with an error there are none
	if len(managers) == 0 {
		e.doubt("kube-controller-manager's flags cannot be read, so its certificates are taken to last a year")
	}
	for _, manager := range managers {
		if duration, err := time.ParseDuration(manager.Flag(fleet.SigningDurationFlag)); err == nil {
			longest = max(longest, duration)
		}
	}
	return audit.Exposure{Kind: audit.ExposedCertificate, Name: signedByKubernetes, Until: e.ban.At.Add(longest + margin)}
}

// printRemains says what is left to the operator once a node is expelled.
func printRemains(page *term.Page, b *ban.Ban) {
	page.Linef("")
	page.Row("IT HAS HAD", "NAME", "VALID UNTIL")
	for _, kind := range []audit.ExposureKind{audit.ExposedSecret, audit.ExposedAccount, audit.ExposedCertificate} {
		for _, exposure := range b.Exposed {
			until := "-"
			if !exposure.Until.IsZero() {
				until = text.Time(exposure.Until)
			}
			if exposure.Kind == kind {
				page.Row(string(kind), exposure.Name, until)
			}
		}
	}
	page.Linef("")
	for _, exposure := range b.Exposed {
		if exposure.Kind == audit.ExposedMore {
			page.Verdictf(false, "Beyond the list: %s.", exposure.Name)
		}
	}
	page.Linef("What is left for you to do:")
	page.Linef("- Shut the machine down. Its containers may still be running.")
	if b.WatchesEnded {
		page.Linef("- Replace these Secrets, and those of any Pod that ran there earlier. Its watches have ended.")
	} else {
		page.Linef("- Do not replace a Secret until every kube-apiserver has restarted, or a watch that the node has open gets the new value.")
		page.Linef("  `kubelet-ca nodes expel %s --restart-verifiers` does that.", b.Node)
		page.Linef("- Then replace these Secrets, and those of any Pod that ran there earlier.")
	}
	page.Linef("- Check what these service accounts did, and replace any Secret that they may read.")
	page.Linef("- Leave the ban until these certificates have expired, since none can be revoked.")
}
