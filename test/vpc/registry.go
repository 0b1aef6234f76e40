//go:build e2e

package vpc

import (
	"crypto/x509"
	"fmt"
	"net"

	"github.com/kubeletca/kubelet-ca/test/lab"
)

// Registry is where StartRegistry listens.
const Registry = Gateway + ":5000"

// StartRegistry runs the CNCF's Distribution with TLS. It returns the file of the CA, which the hosts already trust.
func (v *VPC) StartRegistry() (caFile string) {
	v.T.Helper()
	serving := v.registryCA.Leaf(func(c *x509.Certificate) { c.IPAddresses = []net.IP{net.ParseIP(Gateway)} })
	certFile, keyFile := serving.Files(v.T)
	config := v.Write(v.Dir+"/registry.yaml", fmt.Sprintf(`version: 0.1
http: {addr: %q, tls: {certificate: %q, key: %q}}
storage: {filesystem: {rootdirectory: %q}}
`, Registry, certFile, keyFile, v.Dir+"/registry"))
	registry := v.Start("registry", lab.Command{Args: []string{"docker-registry", "serve", config}})
	v.Await("the registry", func() error { return registry.Logged("listening on") })
	caFile, _ = v.registryCA.Files(v.T)
	return caFile
}
