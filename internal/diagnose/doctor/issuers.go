package doctor

import "context"

// checkIssuers asks the servers, since the bundle does not show whether an operator chose to trust a CA's issuers.
func (e *exam) checkIssuers(_ context.Context, c *check) error {
	if e.replicasErr != nil {
		return e.replicasErr
	}
	if !e.installed() {
		c.skip("kubelet-ca is not running")
		return nil
	}
	for i := range e.replicas {
		if issuer := e.replicas[i].InheritedIssuer; issuer != "" {
			c.add(fail, "kubelet-ca ca drop-issuers", "the bundle has the first CA's issuers, so any server under %q passes as a kubelet and as a kubelet-ca server", issuer)
			return nil
		}
	}
	c.summarize("no server reports issuers that came with the first CA")
	return nil
}
