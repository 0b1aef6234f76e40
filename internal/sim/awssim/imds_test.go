package awssim

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/aws-sdk-go-v2/service/sts"
)

func TestMetadata(t *testing.T) {
	f := start(t)
	f.Put(f.multihomed())
	f.Put(Instance{ID: nodeID(2)})
	get := func(n int, path string) string {
		client := imds.New(imds.Options{Endpoint: f.endpoint.IMDS(nodeID(n)), ClientEnableState: imds.ClientEnabled})
		out, err := client.GetMetadata(t.Context(), &imds.GetMetadataInput{Path: path})
		if err != nil {
			return err.Error()
		}
		body, err := io.ReadAll(out.Content)
		check(t, err)
		check(t, out.Content.Close())
		return string(body)
	}
	const macs = "network/interfaces/macs/"
	first, second := macs+macAddress(nodeID(1), 0), macs+macAddress(nodeID(1), 1)
	for path, want := range map[string]string{
		"instance-id":               nodeID(1),
		"placement/region":          "us-west-2",
		"iam/security-credentials/": "node",
		"mac":                       macAddress(nodeID(1), 0),
		"local-ipv4":                "10.0.0.1",
		"public-ipv4":               "203.0.113.7",
		"ipv6":                      "2001:db8::1",
		"local-hostname":            "ip-10-0-0-1.us-west-2.compute.internal",
		first + "/local-ipv4s":      "10.0.0.1\n10.0.0.9",
		first + "/public-ipv4s":     "203.0.113.7",
		second + "/":                "device-number\nipv6s",
		second + "/device-number":   "1",
		second + "/ipv6s":           "2001:db8::2\n2001:db8::3",
	} {
		equal(t, path, get(1, path), want)
	}
	equal(t, "interfaces", strings.Count(get(1, macs)+"\n", "/\n"), 2)
	for _, path := range []string{"mac", "local-ipv4", "public-ipv4", "ipv6", "local-hostname", "iam/security-credentials/", macs} {
		equal(t, path+" is absent", strings.Contains(get(2, path), "StatusCode: 404"), true)
	}
}

func TestMetadataNeedsItsOwnLiveToken(t *testing.T) {
	f := start(t)
	f.Put(f.node(1))
	f.Put(f.node(2))
	do := func(method string, n int, path, header, value string) (int, []byte) {
		r, err := http.NewRequestWithContext(t.Context(), method, f.endpoint.URL+"/imds/"+nodeID(n)+"/latest/"+path, nil)
		check(t, err)
		r.Header.Set(header, value)
		return f.send(t, r)
	}
	read := func(n int, token []byte) int {
		status, _ := do(http.MethodGet, n, "meta-data/instance-id", tokenHeader, string(token))
		return status
	}
	_, token := do(http.MethodPut, 1, "api/token", tokenTTLHeader, "60")
	equal(t, "own token", read(1, token), http.StatusOK)
	equal(t, "no token", read(1, nil), http.StatusUnauthorized)
	equal(t, "another's token", read(2, token), http.StatusUnauthorized)
	f.advance(time.Minute)
	equal(t, "expired token", read(1, token), http.StatusUnauthorized)
}

func TestEnvironments(t *testing.T) {
	f := start(t)
	creds := f.Put(f.node(1))
	for name, env := range map[string][]string{"static": f.endpoint.Env(creds), "instance": f.endpoint.InstanceEnv(nodeID(1))} {
		t.Run(name, func(t *testing.T) {
			for _, entry := range os.Environ() {
				if key, _, _ := strings.Cut(entry, "="); strings.HasPrefix(key, "AWS_") {
					t.Setenv(key, "") // restores it afterwards
					check(t, os.Unsetenv(key))
				}
			}
			for _, entry := range env {
				key, value, _ := strings.Cut(entry, "=")
				t.Setenv(key, value)
			}
			for _, key := range []string{"AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"} {
				if value := os.Getenv(key); !strings.HasPrefix(value, "http://127.0.0.1:") {
					t.Fatalf("%s is %q, so the SDK would leave the simulator", key, value)
				}
			}
			before := f.Stats(IMDS).Calls
			cfg, err := config.LoadDefaultConfig(t.Context(), config.WithEC2IMDSRegion())
			check(t, err)
			out, err := sts.NewFromConfig(cfg).GetCallerIdentity(t.Context(), nil)
			check(t, err)
			equal(t, "ARN", *out.Arn, "arn:aws:sts::111122223333:assumed-role/node/"+nodeID(1))
			equal(t, "used IMDS", f.Stats(IMDS).Calls > before, name == "instance")
		})
	}
}
