package main

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestVersionsSuitEveryFormat(t *testing.T) {
	for _, want := range []version{
		{"v1.2.3", "1.2.3", "1.2.3", "1.2.3"},
		{"1.2", "1.2", "1.2", "1.2.0"},
		{"2026.01.02.3", "2026.01.02.3", "2026.01.02.3", "2026.1.2+3"},
		{"v1.2.3-dirty", "1.2.3-dirty", "1.2.3+dirty", "1.2.3+dirty"},
		{"v1.2.3-4-gabc1234", "1.2.3-4-gabc1234", "1.2.3+4.gabc1234", "1.2.3+4.gabc1234"},
		{"v1.2.3-rc.1", "1.2.3-rc.1", "1.2.3~rc.1", "1.2.3-rc.1"},
		{"v1.2.3-rc-1-4-gabc1234-dirty", "1.2.3-rc-1-4-gabc1234-dirty", "1.2.3~rc.1+4.gabc1234.dirty", "1.2.3-rc.1+4.gabc1234.dirty"},
		{"v1.2.3+site.1-dirty", "1.2.3-site.1-dirty", "1.2.3+site.1.dirty", "1.2.3+site.1.dirty"},
		{"1234567", "1234567", "0.0.0+1234567", "0.0.0+1234567"},
		{"abc1234-dirty", "abc1234-dirty", "0.0.0+abc1234.dirty", "0.0.0+abc1234.dirty"},
		{"devel", "devel", "0.0.0+devel", "0.0.0+devel"},
		{"vendor/a_b", "vendor-a_b", "0.0.0+vendor.a.b", "0.0.0+vendor.a.b"},
	} {
		if got, err := parseVersion(want.stamp); err != nil || got != want {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	for _, bad := range []string{"", "-dirty", "1.0 beta", "1'", strings.Repeat("1", 129)} {
		if _, err := parseVersion(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestRegistries(t *testing.T) {
	for _, good := range []string{"localhost", "127.0.0.1:5000", "mirror:5000", "111122223333.dkr.ecr.us-west-2.amazonaws.com/team/infra/"} {
		if got, err := parseRegistry(good); err != nil || got != strings.TrimSuffix(good, "/") {
			t.Errorf("%q gave %q, %v", good, got, err)
		}
	}
	for _, bad := range []string{"", "team", "https://registry.example.com", "registry.example.com/Team", "registry.example.com/a:1", "a.b\nc"} {
		if _, err := parseRegistry(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestPlatformsHaveOneOrder(t *testing.T) {
	got, err := parsePlatforms("linux/arm64,linux/amd64,linux/arm64")
	if want := []platform{{"linux", "amd64"}, {"linux", "arm64"}}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	for _, bad := range []string{"", "linux", "linux/amd64,", "windows/amd64"} {
		if _, err := parsePlatforms(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestAgentSizeLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "agent")
	writeFile(t, path, "")
	for size, fits := range map[int64]bool{20_000_000: true, 20_000_001: false} {
		if err := os.Truncate(path, size); err != nil {
			t.Fatal(err)
		}
		if err := checkAgentSize(path); (err == nil) != fits {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

func TestPublishRemovesOnlyItsOwn(t *testing.T) {
	out := t.TempDir()
	release := func(names ...string) {
		staged := t.TempDir()
		for _, name := range names {
			writeFile(t, filepath.Join(staged, name), name)
		}
		if err := publish(staged, out, io.Discard); err != nil {
			t.Fatal(err)
		}
	}
	// notes.txt stands for a file that the operator has added to the sums.
	release("kubelet-ca_1.deb", "kubelet-ca_1.rpm", "notes.txt")
	writeFile(t, filepath.Join(out, "kubelet-ca_1.rpm"), "since signed")
	writeFile(t, filepath.Join(out, "kubelet-ca_0.deb"), "never listed")
	release("kubelet-ca_2.deb")

	entries, err := os.ReadDir(out)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, e := range entries {
		got = append(got, e.Name())
	}
	if want := []string{sumsFile, "kubelet-ca_0.deb", "kubelet-ca_1.rpm", "kubelet-ca_2.deb", "notes.txt"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func writeFile(t *testing.T, path, data string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
		t.Fatal(err)
	}
}
