package main

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"golang.org/x/crypto/bcrypt"
)

const user, password = "publisher", "a-test-password"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// startRegistry runs the CNCF's Distribution on loopback, with a login, and returns its address.
func startRegistry(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	hash := must(bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost))
	writeFile(t, dir+"/htpasswd", user+":"+string(hash))
	writeFile(t, dir+"/config.yaml", fmt.Sprintf(`version: 0.1
http: {addr: "127.0.0.1:0"}
catalog: {maxentries: 1000}
storage: {filesystem: {rootdirectory: %q}}
auth: {htpasswd: {realm: test, path: %q}}
`, dir, dir+"/htpasswd"))
	server := exec.CommandContext(t.Context(), "docker-registry", "serve", dir+"/config.yaml")
	log := must(server.StderrPipe())
	if err := server.Start(); err != nil {
		t.Fatalf("run this through `make e2e`: %v", err)
	}
	t.Cleanup(func() { _ = server.Wait() }) // the test's context ends it
	listening := regexp.MustCompile(`listening on ([0-9.:]+)`)
	for lines := bufio.NewScanner(log); lines.Scan(); {
		t.Log(lines.Text())
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return match[1]
		}
	}
	t.Fatal("the registry ended before it listened")
	return ""
}

// TestPush runs `make push`, and has Helm render the chart from the registry.
func TestPush(t *testing.T) {
	host := startRegistry(t)
	home := t.TempDir()
	place := host + "/team"
	run := func(args ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = "../.."
		cmd.Env = append(os.Environ(), "DOCKER_CONFIG="+home, "HELM_CONFIG_HOME="+home, "HELM_CACHE_HOME="+home, "MAKEFLAGS=")
		said, err := cmd.CombinedOutput()
		return string(said), err
	}
	push := []string{"make", "push", "VERSION=v1.2.3-4-gabc1234", "PLATFORMS=linux/" + runtime.GOARCH, "DIST=" + filepath.Join(home, "dist")}
	if said, err := run(append(push, "REGISTRY="+exampleRegistry)...); err == nil || !strings.Contains(said, "your own REGISTRY") {
		t.Errorf("pushing to the example: %v: %s", err, said)
	}

	// This is what `docker login` stores.
	login := base64.StdEncoding.EncodeToString([]byte(user + ":" + password))
	writeFile(t, home+"/config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, login))
	if said, err := run(append(push, "REGISTRY="+place)...); err != nil {
		t.Fatalf("%v: %s", err, said)
	}
	auth := remote.WithAuth(&authn.Basic{Username: user, Password: password})
	repositories := must(remote.Catalog(t.Context(), must(name.NewRegistry(host)), auth))
	slices.Sort(repositories)
	if want := []string{"team/kubelet-ca", "team/kubelet-ca-agent", "team/kubelet-ca-server"}; !slices.Equal(repositories, want) {
		t.Errorf("the registry has %q, want %q", repositories, want)
	}

	rendered, err := run("helm", "template", "oci://"+place+"/kubelet-ca", "--plain-http", "--version", "1.2.3+4.gabc1234",
		"--registry-config", home+"/config.json", "--set", "clusterName=prod,machines.static[0].name=a")
	if err != nil {
		t.Fatalf("%v: %s", err, rendered)
	}
	digests := string(must(os.ReadFile(home + "/dist/kubelet-ca-digests_1.2.3-4-gabc1234.txt")))
	// pushed returns the digest that the registry has for a tag.
	pushed := func(repository, tag string) v1.Hash {
		digest := must(remote.Head(must(name.NewTag(repository+":"+tag)), auth)).Digest
		if !strings.Contains(digests, digest.Hex+"  "+repository+"\n") {
			t.Errorf("%s has the digest %s, but the list has:\n%s", repository, digest, digests)
		}
		return digest
	}
	pushed(place+"/kubelet-ca", "1.2.3_4.gabc1234")
	for _, p := range []program{server, agent} {
		const tag = "1.2.3-4-gabc1234"
		repository := place + "/" + string(p)
		pinned := fmt.Sprintf("%s:%s@%s", repository, tag, pushed(repository, tag))
		if !strings.Contains(rendered, "image: "+pinned+"\n") {
			t.Errorf("the chart does not name %s", pinned)
		}
		pulled := must(remote.Image(must(name.NewDigest(pinned)), auth, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH})))
		if err := validate.Image(pulled); err != nil {
			t.Errorf("%s: %v", pinned, err)
		}
	}
}
