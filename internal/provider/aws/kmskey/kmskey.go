// Package kmskey signs with a key in AWS KMS.
package kmskey

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"

	"github.com/kubeletca/kubelet-ca/internal/provider"
	"github.com/kubeletca/kubelet-ca/internal/provider/aws/awsconf"
)

const (
	kmsTimeout    = 5 * time.Second
	kmsMaxMessage = 4096
)

// kmsKey signs with a key that never leaves AWS KMS.
type kmsKey struct {
	client *kms.Client
	arn    string
	public crypto.PublicKey
}

// Open returns a signer for the key with this ARN, once it has signed with it.
func Open(ctx context.Context, config aws.Config, keyARN string) (crypto.Signer, error) {
	parsed, err := arn.Parse(keyARN)
	// An alias can be pointed at another key.
	if err != nil || parsed.Service != "kms" || !strings.HasPrefix(parsed.Resource, "key/") {
		return nil, fmt.Errorf("%q is not a KMS key's ARN, such as arn:aws:kms:REGION:ACCOUNT:key/ID", keyARN)
	}
	ctx, cancel := context.WithTimeout(ctx, kmsTimeout)
	defer cancel()
	key := &kmsKey{client: kms.NewFromConfig(config, func(o *kms.Options) { o.Region = parsed.Region }), arn: keyARN}
	out, err := key.client.GetPublicKey(ctx, &kms.GetPublicKeyInput{KeyId: &keyARN})
	if err != nil {
		return nil, err
	}
	if key.public, err = x509.ParsePKIXPublicKey(out.PublicKey); err != nil {
		return nil, fmt.Errorf("the public key of %s: %w", keyARN, err)
	}
	// kms:GetPublicKey does not imply kms:Sign, and a promotion must not be how that is found out.
	hash := crypto.SHA256
	if public, ok := key.public.(*ecdsa.PublicKey); ok && public.Params().BitSize > 256 {
		hash = map[int]crypto.Hash{384: crypto.SHA384, 521: crypto.SHA512}[public.Params().BitSize]
	}
	if _, err := key.sign(ctx, []byte("kubelet-ca key check"), types.MessageTypeRaw, hash); err != nil {
		return nil, err
	}
	return key, nil
}

func (k *kmsKey) Public() crypto.PublicKey { return k.public }

func (k *kmsKey) Sign(_ io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	return k.sign(context.Background(), digest, types.MessageTypeDigest, opts)
}

// SignMessage lets KMS do the hashing where the message fits, as all but the largest certificates do.
func (k *kmsKey) SignMessage(random io.Reader, message []byte, opts crypto.SignerOpts) ([]byte, error) {
	if len(message) <= kmsMaxMessage {
		return k.sign(context.Background(), message, types.MessageTypeRaw, opts)
	}
	digest := opts.HashFunc().New()
	digest.Write(message)
	return k.Sign(random, digest.Sum(nil), opts)
}

func (k *kmsKey) sign(ctx context.Context, message []byte, kind types.MessageType, opts crypto.SignerOpts) ([]byte, error) {
	if _, pss := opts.(*rsa.PSSOptions); pss {
		return nil, errors.New("RSA-PSS is not supported")
	}
	ctx, cancel := context.WithTimeout(ctx, kmsTimeout)
	defer cancel()
	family := "ECDSA_"
	if _, isRSA := k.public.(*rsa.PublicKey); isRSA {
		family = "RSASSA_PKCS1_V1_5_"
	}
	out, err := k.client.Sign(ctx, &kms.SignInput{
		KeyId: &k.arn, Message: message, MessageType: kind,
		SigningAlgorithm: types.SigningAlgorithmSpec(family + strings.ReplaceAll(opts.HashFunc().String(), "-", "_")),
	})
	if err != nil {
		if reply, ok := errors.AsType[*awshttp.ResponseError](err); !ok || reply.HTTPStatusCode()/100 != 4 || awsconf.Throttled(err) {
			err = fmt.Errorf("%w: %w", provider.ErrOutage, err)
		}
		return nil, err
	}
	return out.Signature, nil
}
