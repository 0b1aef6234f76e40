package awssim

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"encoding/hex"
	"fmt"
	"net"
	"regexp"
)

var instanceIDPattern = regexp.MustCompile(`^i-([0-9a-f]{8}|[0-9a-f]{17})$`)

func newUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // documented never to fail
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// The IDs below are derived from their owner, so they are stable without being stored.

func iamID(prefix, owner string) string {
	sum := sha256.Sum256([]byte(owner))
	return prefix + base32.StdEncoding.EncodeToString(sum[:15])[:17]
}

func resourceID(prefix, owner string) string {
	sum := sha256.Sum256([]byte(prefix + owner))
	return prefix + hex.EncodeToString(sum[:9])[:17]
}

// macAddress does not sort in device order, since real ones do not.
func macAddress(instanceID string, device int) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%d", instanceID, device))
	sum[0] = 0x02 // locally administered
	return net.HardwareAddr(sum[:6]).String()
}
