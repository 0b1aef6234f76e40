package ca

import (
	"crypto"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/kubeletca/kubelet-ca/pkiutil"
)

// A Key says where a CA's key is. At most one field is set.
type Key struct {
	// File is read by each replica on its own host, and never copied.
	File      string `json:"file,omitempty"`
	KMS       string `json:"kms,omitempty"`
	Generated Sealed `json:"generated,omitzero"`
}

// String says where the key is, and never what it is.
func (k Key) String() string {
	switch {
	case k.File != "":
		return "file:" + k.File
	case k.KMS != "":
		return "kms:" + k.KMS
	case k.Generated != Sealed{}:
		return "generated"
	}
	return "none"
}

// InKeyset reports whether the keyset holds the key itself.
func (k Key) InKeyset() bool { return k.Generated != Sealed{} }

// Check refuses a Key that is in several places, or that holds a key whose public half is not public.
func (k Key) Check(public crypto.PublicKey) error {
	if !slices.Contains([]Key{{File: k.File}, {KMS: k.KMS}, {Generated: k.Generated}}, k) {
		return errors.New("it has several keys")
	}
	if k.Generated == (Sealed{}) {
		return nil
	}
	key, err := k.Generated.open()
	if err != nil || !pkiutil.SameKey(key.Public(), public) {
		return errors.New("its key is unreadable or not its own")
	}
	return nil
}

// ForStorage returns a Key whose JSON has any generated key in it.
func (k Key) ForStorage() Key {
	k.Generated.forStorage = k.Generated != Sealed{}
	return k
}

// Sealed is a key that a server generated. Other packages can compare it, and see it only through Key.ForStorage.
type Sealed struct {
	// pem is PKCS#8.
	pem        string
	forStorage bool
}

// Format keeps the key out of anything that prints it, with whatever verb.
func (Sealed) Format(out fmt.State, _ rune) { _, _ = io.WriteString(out, "sealed") }

// MarshalJSON gives the stored form, which is the key itself. Otherwise it fails, since a stand-in might be stored in the key's place.
func (s Sealed) MarshalJSON() ([]byte, error) {
	if !s.forStorage {
		return nil, errors.New("a generated key is written only to a stored keyset")
	}
	return json.Marshal(s.pem)
}

// UnmarshalJSON reads the stored form.
func (s *Sealed) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &s.pem) }

func (s Sealed) open() (crypto.Signer, error) { return pkiutil.ParsePrivateKey([]byte(s.pem)) }
