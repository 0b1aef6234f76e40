package awssim

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	_ "crypto/sha512" // registers SHA-384 and SHA-512
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
)

const (
	kmsTargetPrefix = "TrentService."
	kmsContentType  = "application/x-amz-json-1.1"
	maxMessage      = 4096
)

// KeySpec is a kind of KMS signing key.
type KeySpec string

// The supported key specs.
const (
	P256    KeySpec = "ECC_NIST_P256"
	RSA2048 KeySpec = "RSA_2048"
)

var signingAlgorithms = map[KeySpec]map[string]crypto.SignerOpts{
	P256: {"ECDSA_SHA_256": crypto.SHA256},
	RSA2048: {
		"RSASSA_PKCS1_V1_5_SHA_256": crypto.SHA256,
		"RSASSA_PKCS1_V1_5_SHA_384": crypto.SHA384,
		"RSASSA_PKCS1_V1_5_SHA_512": crypto.SHA512,
		"RSASSA_PSS_SHA_256":        &rsa.PSSOptions{Hash: crypto.SHA256, SaltLength: rsa.PSSSaltLengthEqualsHash},
		"RSASSA_PSS_SHA_384":        &rsa.PSSOptions{Hash: crypto.SHA384, SaltLength: rsa.PSSSaltLengthEqualsHash},
		"RSASSA_PSS_SHA_512":        &rsa.PSSOptions{Hash: crypto.SHA512, SaltLength: rsa.PSSSaltLengthEqualsHash},
	},
}

type kmsKey struct {
	arn      string
	spec     KeySpec
	signer   crypto.Signer
	public   []byte // PKIX, in DER
	disabled atomic.Bool
}

type kmsRequest struct {
	KeyID            string `json:"KeyId"`
	Message          []byte
	MessageType      string
	SigningAlgorithm string
}

// CreateKey creates an enabled signing key. Calls may name it by its ARN or its ID.
func (c *Cloud) CreateKey(spec KeySpec) (arn string, err error) {
	key := &kmsKey{arn: c.keyARN(newUUID()), spec: spec}
	switch spec {
	case P256:
		key.signer, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case RSA2048:
		key.signer, err = rsa.GenerateKey(rand.Reader, 2048)
	default:
		return "", fmt.Errorf("unknown key spec %q: use %s or %s", spec, P256, RSA2048)
	}
	if err != nil {
		return "", fmt.Errorf("generating a %s key: %w", spec, err)
	}
	if key.public, err = x509.MarshalPKIXPublicKey(key.signer.Public()); err != nil {
		return "", fmt.Errorf("encoding a %s key: %w", spec, err)
	}
	c.keys.Store(key.arn, key)
	return key.arn, nil
}

// SetKeyEnabled enables or disables a key, and does nothing if there is none.
func (c *Cloud) SetKeyEnabled(arn string, enabled bool) {
	if key, ok := c.key(arn); ok {
		key.disabled.Store(!enabled)
	}
}

func (c *Cloud) keyARN(id string) string {
	if strings.HasPrefix(id, "arn:") {
		return id
	}
	return "arn:" + c.partition + ":kms:" + c.region + ":" + c.account + ":key/" + id
}

func (c *Cloud) key(id string) (*kmsKey, bool) {
	v, _ := c.keys.Load(c.keyARN(id))
	key, ok := v.(*kmsKey)
	return key, ok
}

func (c *Cloud) serveKMS(call *call, caller *identity) (response, *apiError) {
	target := call.Header.Get("X-Amz-Target")
	action, ok := strings.CutPrefix(target, kmsTargetPrefix)
	if !ok || (action != "GetPublicKey" && action != "Sign") {
		return response{}, badRequest("UnknownOperationException", "Unknown operation '%s'", target)
	}
	var req kmsRequest
	if err := json.Unmarshal(call.body, &req); err != nil {
		return response{}, badRequest("SerializationException", "%v", err)
	}
	key, ok := c.key(req.KeyID)
	switch {
	case caller.denied:
		return response{}, badRequest("AccessDeniedException", "%s", notAuthorized(caller, "kms:"+action))
	case !ok:
		return response{}, badRequest("NotFoundException", "Key '%s' does not exist", c.keyARN(req.KeyID))
	case key.disabled.Load():
		return response{}, badRequest("DisabledException", "%s is disabled.", key.arn)
	case action == "Sign":
		return key.sign(req)
	}
	return jsonResponse(http.StatusOK, kmsContentType, map[string]any{
		"KeyId":                 key.arn,
		"KeySpec":               key.spec,
		"CustomerMasterKeySpec": key.spec,
		"KeyUsage":              "SIGN_VERIFY",
		"PublicKey":             key.public,
		"SigningAlgorithms":     slices.Sorted(maps.Keys(signingAlgorithms[key.spec])),
	}), nil
}

func (k *kmsKey) sign(req kmsRequest) (response, *apiError) {
	if len(req.Message) == 0 || len(req.Message) > maxMessage {
		return response{}, badRequest("ValidationException", "Value at 'message' must have length between 1 and %d", maxMessage)
	}
	opts, ok := signingAlgorithms[k.spec][req.SigningAlgorithm]
	if !ok {
		return response{}, badRequest("InvalidKeyUsageException", "Algorithm %s is incompatible with key spec %s.", req.SigningAlgorithm, k.spec)
	}
	digest := req.Message
	switch req.MessageType {
	case "", "RAW":
		h := opts.HashFunc().New()
		h.Write(req.Message)
		digest = h.Sum(nil)
	case "DIGEST":
		if len(digest) != opts.HashFunc().Size() {
			return response{}, badRequest("ValidationException", "Digest is invalid length for algorithm %s.", req.SigningAlgorithm)
		}
	default:
		return response{}, badRequest("ValidationException", "Value '%s' at 'messageType' must be RAW or DIGEST", req.MessageType)
	}
	signature, err := k.signer.Sign(rand.Reader, digest, opts)
	if err != nil {
		return response{}, &apiError{http.StatusInternalServerError, "KMSInternalException", err.Error()}
	}
	return jsonResponse(http.StatusOK, kmsContentType, map[string]any{
		"KeyId":            k.arn,
		"Signature":        signature,
		"SigningAlgorithm": req.SigningAlgorithm,
	}), nil
}
