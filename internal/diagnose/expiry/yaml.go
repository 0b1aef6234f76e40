package expiry

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"sigs.k8s.io/yaml"

	"github.com/kubeletca/kubelet-ca/internal/host/bounded/yamllimit"
	"github.com/kubeletca/kubelet-ca/internal/text/textfile"
)

// syntaxError matches the parser's complaints about syntax, which are fixed phrases.
var syntaxError = regexp.MustCompile(`yaml: ((?:line \d+: )?(?:could not|did not|found|mapping|block|control|invalid (?:leading|trailing))[-a-zA-Z8 ':,<>\]}]*)$`)

// decodeYAML reads YAML or JSON. Its errors quote nothing of the input, as the
// parser's own may, because a kubeconfig holds keys and tokens.
func decodeYAML(data []byte, into any) error {
	data = textfile.Normalize(data)
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("is empty")
	}
	if err := yamllimit.Check(data); err != nil {
		return err
	}
	err := yaml.Unmarshal(data, into)
	if err == nil {
		return nil
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if mismatch.Field == "" {
			return errors.New("is not a YAML mapping")
		}
		return fmt.Errorf("has the wrong kind of value for %s", mismatch.Field)
	}
	if mistake := textfile.PasteMistake(string(data)); mistake != "" {
		return fmt.Errorf("is not valid YAML: %s", mistake)
	}
	if match := syntaxError.FindStringSubmatch(err.Error()); match != nil {
		return fmt.Errorf("is not valid YAML: %s", match[1])
	}
	return errors.New("is not valid YAML")
}
