package awssim

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
)

const (
	algorithm  = "AWS4-HMAC-SHA256"
	terminator = "aws4_request"
	dateLayout = "20060102T150405Z"
)

// authorization is a parsed Signature Version 4 Authorization header.
type authorization struct {
	accessKeyID, day, region string
	service                  Service
	signedHeaders            []string
	signature                string
}

func parseAuthorization(header string) (authorization, error) {
	rest, ok := strings.CutPrefix(header, algorithm+" ")
	if !ok {
		return authorization{}, fmt.Errorf("the Authorization header must use %s", algorithm)
	}
	fields := map[string]string{}
	for field := range strings.SplitSeq(rest, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		fields[name] = value
	}
	for _, name := range []string{"Credential", "SignedHeaders", "Signature"} {
		if fields[name] == "" {
			return authorization{}, fmt.Errorf("the Authorization header requires '%s' parameter", name)
		}
	}
	scope := strings.Split(fields["Credential"], "/")
	if len(scope) != 5 || scope[4] != terminator {
		return authorization{}, fmt.Errorf("the credential must have the form keyid/date/region/service/%s", terminator)
	}
	return authorization{
		accessKeyID:   scope[0],
		day:           scope[1],
		region:        scope[2],
		service:       Service(scope[3]),
		signedHeaders: strings.Split(fields["SignedHeaders"], ";"),
		signature:     fields["Signature"],
	}, nil
}

// matches reports whether secret made the signature over r and body.
func (a authorization) matches(r *http.Request, body []byte, secret string) bool {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return false // the pairs that failed to parse would go unsigned
	}
	lines := []string{r.Method, canonicalPath(r.URL), canonicalQuery(query)}
	for _, name := range a.signedHeaders {
		lines = append(lines, name+":"+canonicalHeader(r, name))
	}
	lines = append(lines, "", strings.Join(a.signedHeaders, ";"), hexDigest(body))

	scope := []string{a.day, a.region, string(a.service), terminator}
	key := []byte("AWS4" + secret)
	for _, part := range scope {
		key = mac(key, part)
	}
	want := mac(key, strings.Join([]string{
		algorithm,
		r.Header.Get("X-Amz-Date"),
		strings.Join(scope, "/"),
		hexDigest([]byte(strings.Join(lines, "\n"))),
	}, "\n"))
	return hmac.Equal([]byte(hex.EncodeToString(want)), []byte(a.signature))
}

// canonicalPath escapes the escaped path again, as all services but S3 do.
func canonicalPath(u *url.URL) string {
	sent := u.EscapedPath()
	clean := path.Clean("/" + sent)
	if clean != "/" && strings.HasSuffix(sent, "/") {
		clean += "/"
	}
	return strings.ReplaceAll(escape(clean), "%2F", "/")
}

func canonicalQuery(query url.Values) string {
	escaped := make(url.Values, len(query))
	for name, values := range query {
		for _, value := range values {
			escaped.Add(escape(name), escape(value))
		}
	}
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(escaped)) {
		slices.Sort(escaped[name])
		for _, value := range escaped[name] {
			pairs = append(pairs, name+"="+value)
		}
	}
	return strings.Join(pairs, "&")
}

func canonicalHeader(r *http.Request, name string) string {
	values := slices.Clone(r.Header.Values(name))
	switch {
	case name == "host": // net/http moves it out of Header
		return r.Host
	case name == "content-length" && len(values) == 0: // a request that never crossed a wire
		return strconv.FormatInt(r.ContentLength, 10)
	}
	for i, value := range values {
		values[i] = strings.Join(strings.Fields(value), " ")
	}
	return strings.Join(values, ",")
}

func escape(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }

func hexDigest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

func mac(key []byte, data string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(data))
	return h.Sum(nil)
}
