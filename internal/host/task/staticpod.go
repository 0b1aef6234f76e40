package task

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/host/kubelet"
	"github.com/kubeletca/kubelet-ca/internal/kube/probe"
	"github.com/kubeletca/kubelet-ca/pkiutil"
)

const (
	manifestDir = "/etc/kubernetes/manifests"
	podLogs     = "/var/log/pods"
)

// ManifestFile returns the file that a task on a static Pod reads, and may edit.
func (t Task) ManifestFile() string { return path.Join(manifestDir, t.Component+".yaml") }

func (t Task) readManifest(host Host) (*manifest, error) {
	data, err := host.Root.ReadFile(t.ManifestFile())
	if err != nil {
		return nil, err
	}
	m, err := parseManifest(string(data))
	if err == nil && m.health == nil {
		err = errors.New("it has no HTTP probe by which to tell that it works")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", t.ManifestFile(), err)
	}
	return m, nil
}

func (t Task) setFlags(ctx context.Context, host Host) Result {
	before, err := t.readManifest(host)
	var after *manifest
	if err == nil {
		after, err = before.with(t.Component, t.Flags)
	}
	if err != nil {
		return result(ByHand, "%v; give %s %v", err, t.Component, t.Flags)
	}
	backup := path.Join(kubelet.UndoDir, t.Component+".yaml")
	if after.text == before.text {
		return t.confirm(ctx, host, after, backup)
	}
	if err := t.checkTrustFile(ctx, host); err != nil {
		return result(ByHand, "with %s, %s would reject this host's kubelet: %v", t.TrustFile, t.Component, err)
	}
	if err := t.checkTrustIsNarrow(host); err != nil {
		return result(ByHand, "with %s, %s could trust more than the bundle: %v", t.TrustFile, t.Component, err)
	}
	write := func(from, to *manifest) error {
		return kubelet.Apply(host.Root, []kubelet.Change{{Path: t.ManifestFile(), Before: []byte(from.text), After: []byte(to.text)}})
	}
	oldLogs := t.logFiles(host)
	// The backup is for a person, if this Pod is killed while the program is down.
	if err = kubelet.Keep(host.Root, backup, []byte(before.text)); err == nil {
		err = write(before, after)
	}
	if err != nil {
		return result(ByHand, "%v; give %s %v", errors.Join(err, kubelet.Discard(host.Root, backup)), t.Component, t.Flags)
	}
	outcome := t.try(ctx, func(ctx context.Context) error {
		err := await(ctx, func(ctx context.Context) error {
			// The kubelet numbers a container's logs from 0. One crash may only mean that the old process still had the port.
			if slices.ContainsFunc(t.newLogs(host, oldLogs), func(log string) bool { return path.Base(log) == "2.log" }) && after.process(host) == 0 {
				return hopeless{errors.New("it keeps exiting")}
			}
			return after.works(ctx, host, 0)
		})
		if err != nil {
			return fmt.Errorf("%s did not come back: %w%s", t.Component, err, lastWords(host, t.newLogs(host, oldLogs)))
		}
		return nil
	}, func(ctx context.Context) error {
		if err := write(after, before); err != nil {
			return err
		}
		return await(ctx, func(ctx context.Context) error { return before.works(ctx, host, 0) })
	})
	if outcome.Outcome != Broken {
		_ = kubelet.Discard(host.Root, backup) // at worst a spare copy stays
	}
	return outcome
}

// checkTrustFile is needed because kube-apiserver is healthy with the wrong CA too.
func (t Task) checkTrustFile(ctx context.Context, host Host) error {
	if t.TrustFile == "" {
		return nil
	}
	roots, err := t.readTrustFile(host)
	if err != nil {
		return err
	}
	chain, err := probe.Chain(ctx, t.Address)
	if err != nil {
		return err
	}
	return pkiutil.Verify(chain, roots, x509.ExtKeyUsageServerAuth, time.Now())
}

// checkTrustIsNarrow reads the file itself, since it may have changed since kube-apiserver published it.
func (t Task) checkTrustIsNarrow(host Host) error {
	if t.TrustFile == "" || t.Roots == "" {
		return nil
	}
	bundle, err := pkiutil.ParseCertificates([]byte(t.Roots))
	if err != nil {
		return fmt.Errorf("the task's bundle %w", err)
	}
	trusted, err := t.readTrustFile(host)
	if err != nil {
		return err
	}
	if other := probe.FirstOutside(trusted, bundle); other != nil {
		return fmt.Errorf("the file also has the CA %q", probe.Name(other.Subject))
	}
	return nil
}

func (t Task) readTrustFile(host Host) ([]*x509.Certificate, error) {
	data, err := host.Root.ReadFile(t.TrustFile)
	if err != nil {
		return nil, err
	}
	roots, err := pkiutil.ParseCertificates(data)
	if err != nil {
		return nil, fmt.Errorf("the file %w", err)
	}
	return roots, nil
}

// confirm is for a manifest that has the flags already, perhaps from a Pod that was killed before it saw them work.
func (t Task) confirm(ctx context.Context, host Host, m *manifest, backup string) Result {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if err := await(ctx, func(ctx context.Context) error { return m.works(ctx, host, 0) }); err != nil {
		return result(Broken, "%s has the flags already, but %v", t.Component, err)
	}
	_ = kubelet.Discard(host.Root, backup) // at worst a spare copy stays
	return Result{Outcome: Unchanged}
}

func (t Task) restart(ctx context.Context, host Host) Result {
	m, err := t.readManifest(host)
	if err != nil {
		return result(ByHand, "%v; restart %s", err, t.Component)
	}
	old := m.process(host)
	if old == 0 {
		return result(ByHand, "no process has the command in %s; restart %s", t.ManifestFile(), t.Component)
	}
	// Asked politely, kube-apiserver waits a minute for its watches.
	if err := host.Kill(old); err != nil {
		return result(ByHand, "%v; restart %s", err, t.Component)
	}
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if err := await(ctx, func(ctx context.Context) error { return m.works(ctx, host, old) }); err != nil {
		return result(Broken, "%s did not come back: %v", t.Component, err)
	}
	return Result{Outcome: Changed}
}

// process returns the ID of the process that has the manifest's whole command, or 0. A host may run other clusters' control planes too.
func (m *manifest) process(host Host) int {
	entries, _ := host.Root.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		line, _ := host.Root.ReadFile(path.Join("/proc", entry.Name(), "cmdline")) // it may have ended
		same := func(running, written string) bool { return running == written || strings.Contains(written, "$(") }
		if slices.EqualFunc(strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00"), m.command(), same) {
			return pid
		}
	}
	return 0
}

// works returns nil if a process other than old runs the manifest's command, and passes the kubelet's own check.
func (m *manifest) works(ctx context.Context, host Host, old int) error {
	pid := m.process(host)
	if pid == 0 || pid == old {
		return errors.New("it is not running")
	}
	url := strings.ToLower(cmp.Or(m.health.Scheme, "http")) + "://" + net.JoinHostPort(cmp.Or(m.health.Host, "127.0.0.1"), m.health.Port) + m.health.Path
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, http.NoBody)
	if err != nil {
		return hopeless{err}
	}
	//nolint:gosec // The kubelet's probe does not verify either, and nothing is sent.
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	_ = response.Body.Close()
	if response.StatusCode != http.StatusOK || m.process(host) != pid {
		return fmt.Errorf("%s answers %s", url, response.Status)
	}
	return nil
}

func (t Task) logFiles(host Host) (files []string) {
	pods, _ := host.Root.ReadDir(podLogs) // without logs, a failure only takes longer and says less
	for _, pod := range pods {
		if dir := path.Join(podLogs, pod.Name(), t.Component); strings.HasPrefix(pod.Name(), "kube-system_"+t.Component+"-") {
			logs, _ := host.Root.ReadDir(dir)
			for _, log := range logs {
				files = append(files, path.Join(dir, log.Name()))
			}
		}
	}
	return files
}

func (t Task) newLogs(host Host, old []string) []string {
	return slices.DeleteFunc(t.logFiles(host), func(log string) bool { return slices.Contains(old, log) })
}

// lastWords returns the last line of the newest log that has any.
func lastWords(host Host, logs []string) string {
	for _, log := range slices.Backward(logs) {
		data, _ := host.Root.ReadFile(log)
		lines := strings.Split(strings.TrimSpace(string(data)), "\n")
		// The runtime puts a time, a stream and a mark before each.
		if fields := strings.SplitN(lines[len(lines)-1], " ", 4); len(fields) == 4 {
			return ". Its log ends: " + fields[3]
		}
	}
	return ""
}
