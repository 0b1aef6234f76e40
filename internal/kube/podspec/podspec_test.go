package podspec_test

import (
	"testing"

	"github.com/kubeletca/kubelet-ca/internal/kube/podspec"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

func TestFlags(t *testing.T) {
	for what, tc := range map[string]struct {
		command []string
		want    map[string]string
	}{
		"joined or apart":       {[]string{"x", "--a=1", "--b", "2"}, map[string]string{"a": "1", "b": "2"}},
		"no value":              {[]string{"--a", "--b"}, map[string]string{"a": "true", "b": "true"}},
		"the last one counts":   {[]string{"--a_b=1", "--a-b="}, map[string]string{"a-b": ""}},
		"in a shell":            {[]string{"sh", "-c", `exec x --a="1" --b 2`}, map[string]string{"a": "1", "b": "2"}},
		"a script after --":     {[]string{"bash", "-c", "--", "exec x --a=1"}, map[string]string{"a": "1"}},
		"a script after a flag": {[]string{"bash", "-c", "--norc", "exec x \\\n--a=1"}, map[string]string{"norc": "exec", "a": "1"}},
		"several in one word":   {[]string{"--a=1 --b", "--c 3"}, map[string]string{"a": "1", "b": "true", "c": "3"}},
		"paths with spaces":     {[]string{"--a=/x y", "--b", "/x y"}, map[string]string{"a": "/x y", "b": "/x y"}},
	} {
		t.Run(what, func(t *testing.T) { expect.Equal(t, podspec.Flags(tc.command), tc.want) })
	}
}

func TestLocateFollowsTheInnermostMount(t *testing.T) {
	mounts := []podspec.Mount{{Name: "inner", MountPath: "/etc/pki/"}, {Name: "outer", MountPath: "/etc"}, {Name: "file", MountPath: "/ca.crt", SubPath: "a/b.crt"}}
	for file, want := range map[string][2]string{
		"/etc/pki/ca.crt": {"inner", "ca.crt"}, "/etc/pki2/ca.crt": {"outer", "pki2/ca.crt"}, "/etc/pki/../x": {"outer", "x"}, "/ca.crt": {"file", "a/b.crt"}, "/x": {}, "": {},
	} {
		if volume, inside := podspec.Locate(mounts, file); [2]string{volume, inside} != want {
			t.Errorf("%q is %q in the volume %q, want %q in %q", file, inside, volume, want[1], want[0])
		}
	}
}
