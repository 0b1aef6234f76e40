package fleet

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
)

// The flags by which kube-apiserver and metrics-server are told what to trust.
const (
	CAFlag        = "kubelet-certificate-authority"
	InsecureFlag  = "kubelet-insecure-tls"
	PlainHTTPFlag = "deprecated-kubelet-completely-insecure"
)

// SigningDurationFlag is how long kube-controller-manager's certificates last.
const SigningDurationFlag = "cluster-signing-duration"

const (
	addressTypesFlag = "kubelet-preferred-address-types"
	portFlag         = "kubelet-port"
	statusPortFlag   = "kubelet-use-node-status-port"
)

// readFlags parses with the programs' own library, so that repeats, spaces and quotes mean here what they mean there.
// It returns what it could read, even with an error.
func readFlags(component Component, container *corev1.Container) (*pflag.FlagSet, error) {
	flags := podspec.NewFlagSet()
	for _, name := range []string{InsecureFlag, PlainHTTPFlag, statusPortFlag} {
		flags.Bool(name, false, "")
	}
	for _, name := range []string{
		CAFlag, "kubeconfig", "client-ca-file", "bind-address", "secure-port", "tls-cert-file", "cert-dir", "prometheus-url", "service-cluster-ip-range", "cluster-signing-cert-file", "cluster-signing-key-file",
		"cluster-signing-kubelet-serving-cert-file", "cluster-signing-legacy-unknown-cert-file", "cluster-signing-legacy-unknown-key-file",
		"cluster-signing-kubelet-client-cert-file", "cluster-signing-kubelet-client-key-file",
		"cluster-signing-kube-apiserver-client-cert-file", "cluster-signing-kube-apiserver-client-key-file", SigningDurationFlag,
	} {
		flags.String(name, "", "")
	}
	flags.StringP("node-selector", "l", "", "")
	flags.Int(portFlag, DefaultKubeletPort, "")
	for _, name := range []string{"controllers", "enable-admission-plugins", "admission-control"} {
		flags.StringSlice(name, nil, "")
	}
	flags.StringSlice(addressTypesFlag, []string{"Hostname", "InternalDNS", "InternalIP", "ExternalDNS", "ExternalIP"}, "")

	words, err := commandLine(component, container, flags)
	for _, word := range words {
		if name, _, _ := strings.Cut(word, "="); component == MetricsServer && strings.HasPrefix(name, "--kubelet") && strings.Contains(name, "_") {
			err = fmt.Errorf("it does not start with %s, since it takes no _ for a -", name)
		}
	}
	return flags, errors.Join(err, flags.Parse(words))
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// commandLine does what the kubelet, and then a shell, would do to a container's command and args.
func commandLine(component Component, container *corev1.Container, known *pflag.FlagSet) (words []string, err error) {
	for _, word := range slices.Concat(container.Command, container.Args) {
		unresolved := false
		expanded := reference.ReplaceAllStringFunc(word, func(ref string) string {
			if ref == "$$" {
				return "$"
			}
			for _, variable := range slices.Backward(container.Env) {
				if "$("+variable.Name+")" == ref {
					unresolved = unresolved || variable.ValueFrom != nil || strings.Contains(variable.Value, "$(")
					return variable.Value
				}
			}
			unresolved = unresolved || len(container.EnvFrom) > 0
			return ref
		})
		// A variable in the value of a flag that does not matter here does no harm.
		name, _, joined := strings.Cut(strings.TrimPrefix(word, "--"), "=")
		if unresolved && (!joined || strings.Contains(name, "$") || known.Lookup(name) != nil) {
			err = fmt.Errorf("its argument %q has a variable whose value is not in the Pod", word)
		}
		words = append(words, expanded)
	}
	if len(container.Command) == 0 {
		return words, err
	}
	isProgram := func(word string) bool { return path.Base(word) == string(component) }
	script, isShell := podspec.Script(words)
	if !isShell {
		// Another program could do anything with them, unless it is given this one to run, as go-runner is.
		if !slices.ContainsFunc(words, isProgram) {
			err = fmt.Errorf("%s starts it, and may change its flags", words[0])
		}
		return words, err
	}
	if strings.ContainsAny(script, "$`#") || !slices.ContainsFunc(strings.Fields(script), isProgram) {
		return nil, errors.New("a shell works out its flags when it starts")
	}
	return podspec.Split(script), err
}

// Flag returns the value of one of the flags that readFlags knows.
func (p Program) Flag(name string) string { return p.flags.Lookup(name).Value.String() }

// Enabled reports whether a boolean flag is on.
func (p Program) Enabled(name string) bool { return p.Flag(name) == "true" }

func (p Program) list(name string) []string {
	values, _ := p.flags.GetStringSlice(name) // it fails only for a flag of another type
	return values
}

// Verifies reports whether the program checks kubelets' certificates at all.
func (p Program) Verifies() bool {
	if p.Component == MetricsServer {
		return !p.Enabled(InsecureFlag) && !p.Enabled(PlainHTTPFlag)
	}
	return p.Flag(CAFlag) != ""
}

// SignsServing reports whether a kube-controller-manager signs kubelets' serving certificates.
func (p Program) SignsServing() bool {
	off := slices.ContainsFunc(p.list("controllers"), func(name string) bool {
		return name == "-csrsigning" || name == "-certificatesigningrequest-signing-controller"
	})
	return p.Flag("cluster-signing-cert-file")+p.Flag("cluster-signing-kubelet-serving-cert-file") != "" && !off
}

// RestrictsNodes reports whether a kube-apiserver names the admission plugin NodeRestriction, which is off by default.
func (p Program) RestrictsNodes() bool {
	return slices.Contains(slices.Concat(p.list("enable-admission-plugins"), p.list("admission-control")), "NodeRestriction")
}

// Route returns where the program dials kubelets. Like the program, it keeps an address type that no Node can have.
func (p Program) Route() Route {
	route := Route{Preference: Preference{}, FixedPort: p.Component == MetricsServer && !p.Enabled(statusPortFlag)}
	route.Port, _ = p.flags.GetInt(portFlag)
	for _, name := range p.list(addressTypesFlag) {
		route.Preference = append(route.Preference, corev1.NodeAddressType(name))
	}
	return route
}

// NodeSelector returns the labels of the Nodes that the program dials, or "" for all.
func (p Program) NodeSelector() string { return p.Flag("node-selector") }
