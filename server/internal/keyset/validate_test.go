package keyset_test

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
	"github.com/kubeletca/kubelet-ca/internal/sim/testpki"
	"github.com/kubeletca/kubelet-ca/server/internal/keyset"
)

func TestAnUnsoundKeysetIsNeitherWrittenNorRead(t *testing.T) {
	for _, tc := range []struct {
		says  string
		spoil func(l *lineage)
	}{
		{"format version 1 cannot hold", func(l *lineage) { l.Request = &keyset.Request{} }},
		{"lacks its key or its CSR", func(l *lineage) { l.SetRequest(&keyset.Request{Key: l.CAs[0].Key}) }},
		{"the request: its key is unreadable or not its own", func(l *lineage) {
			l.SetRequest(&keyset.Request{Key: l.CAs[0].Key, CSR: testpki.CSR(testpki.Key(), x509.CertificateRequest{})})
		}},
		{"no format version", func(l *lineage) { l.FormatVersion = 0 }},
		{"no revision", func(l *lineage) { l.Revision = 0 }},
		{"0 CAs are active", func(l *lineage) { l.CAs[0].State = keyset.Previous }},
		{"several CAs are staged", func(l *lineage) { l.CAs[1].State = keyset.Retired; l.stage("third"); l.CAs[1].State = keyset.Staged }},
		{"window is negative", func(l *lineage) { l.Reissue = &keyset.Reissue{Within: -time.Second} }},
		{"listed twice", func(l *lineage) { l.CAs = append(l.CAs, new(*l.CAs[1])); l.CAs[2].State = keyset.Retired }},
		{"its state is", func(l *lineage) { l.CAs[1].State = "revoked" }},
		{"an active CA with no key", func(l *lineage) { l.CAs[0].Key = keyset.Key{} }},
		{"several keys", func(l *lineage) { l.CAs[0].Key.File = "/ca.key" }},
		{"not its own", func(l *lineage) { l.CAs[0].Key = l.CAs[1].Key }},
		{"cross certificate", func(l *lineage) { l.CAs[1].Cross[0].By = "unknown" }},
		{"cross certificate", func(l *lineage) { l.CAs[1].AddCross(l.CAs[0].ID, l.pairs[0].SubCA("another key").Cert) }},
		{"cross certificate", func(l *lineage) {
			l.CAs[1].Cross[0].Certificate = append(l.CAs[1].Cross[0].Certificate, testpki.CA("extra").Cert)
		}},
	} {
		l := newLineage()
		l.stage("second")
		l.cross(0, 1)
		tc.spoil(l)
		if _, err := l.MarshalWithKeys(); err == nil || !strings.Contains(err.Error(), tc.says) {
			t.Errorf("Marshal gave the error %v, want %q", err, tc.says)
		}
		for _, c := range l.CAs {
			if c != nil {
				c.Key = c.Key.ForStorage()
			}
		}
		if l.Request != nil {
			l.Request.Key = l.Request.Key.ForStorage()
		}
		if _, err := keyset.Parse(testpki.Must(json.Marshal(l.Keyset))); !errors.Is(err, keyset.ErrUnreadable) || !strings.Contains(err.Error(), tc.says) {
			t.Errorf("Parse gave the error %v, want %q", err, tc.says)
		}
	}
	if _, err := keyset.Parse([]byte(`{"formatVersion":1,"revision":1,"cas":[{"state":"active"}]}`)); !errors.Is(err, keyset.ErrUnreadable) {
		t.Errorf("a CA with no certificate gave the error %v", err)
	}
}

func TestAKeysetWithMoreAfterItIsDamaged(t *testing.T) {
	stored := testpki.Must(newLineage().MarshalWithKeys())
	_, err := keyset.Parse(append(stored, stored...))
	expect.Error(t, err, "is damaged")
}

func TestAnUnsoundKeysetNeverReachesTheStore(t *testing.T) {
	keeper := newLineage().open(t)
	_, version, err := keeper.Refresh(t.Context())
	expect.OK(t, err)
	expect.Error(t, keeper.Commit(t.Context(), &keyset.Keyset{}, version), "is not valid")
	_, _, err = keeper.Refresh(t.Context())
	expect.OK(t, err)

	keeper = newKeeper(keyset.Directory(t.TempDir()), t.TempDir())
	keeper.Seed = func(context.Context) (*keyset.Keyset, error) { return &keyset.Keyset{}, nil }
	expect.OK(t, keeper.Open(t.Context()))
	expect.Error(t, keeper.StoreError(), "is not valid")
}
