package awssim

import (
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/sts"
)

// The vectors are get-vanilla and get-vanilla-query-order-key-case from AWS's
// Signature Version 4 test suite.
func TestPublishedVectors(t *testing.T) {
	for target, signature := range map[string]string{
		"/":                             "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31",
		"/?Param2=value2&Param1=value1": "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500",
	} {
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, target, nil)
		r.Host = "example.amazonaws.com"
		r.Header.Set("X-Amz-Date", "20150830T123600Z")
		auth, err := parseAuthorization("AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, " +
			"SignedHeaders=host;x-amz-date, Signature=" + signature)
		check(t, err)
		equal(t, target, auth.matches(r, nil, "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"), true)
		equal(t, target+" with another secret", auth.matches(r, nil, "other"), false)
	}
}

// signing describes an STS request for the SDK's signer.
type signing struct {
	Credentials
	host, service, region, query, body string
	skew                               time.Duration
}

func (f *fixture) signed(t *testing.T, change func(*signing)) *http.Request {
	t.Helper()
	s := signing{
		Credentials: f.admin, host: "sts.us-west-2.amazonaws.com", service: "sts", region: "us-west-2",
		body: "Action=GetCallerIdentity&Version=2011-06-15",
	}
	if change != nil {
		change(&s)
	}
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, f.endpoint.URL+"/"+s.query, strings.NewReader(s.body))
	check(t, err)
	r.Host = s.host // only a header: the connection goes to the simulator
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	r.Header.Set("X-Audience", "cluster  one")
	creds := aws.Credentials{AccessKeyID: s.AccessKeyID, SecretAccessKey: s.SecretAccessKey, SessionToken: s.SessionToken}
	check(t, v4.NewSigner().SignHTTP(t.Context(), creds, r, hexDigest([]byte(s.body)), s.service, s.region, f.now().Add(s.skew)))
	return r
}

func (f *fixture) send(t *testing.T, r *http.Request) (status int, body []byte) {
	t.Helper()
	reply, err := f.client.Do(r)
	check(t, err)
	body, err = io.ReadAll(reply.Body)
	check(t, err)
	check(t, reply.Body.Close())
	return reply.StatusCode, body
}

func TestSignatureChecks(t *testing.T) {
	const ok, mismatch, invalid = "200 ", "403 SignatureDoesNotMatch", "403 InvalidClientTokenId"
	f := start(t)
	other := f.NewCredentials(Principal{Role: "other"})
	header := func(name, value string) func(*http.Request) {
		return func(r *http.Request) { r.Header.Set(name, value) }
	}
	for name, tc := range map[string]struct {
		before func(*signing)
		after  func(*http.Request)
		want   string
	}{
		"untouched":             {want: ok},
		"unsigned header added": {after: header("X-Extra", "1"), want: ok},
		"awkward query":         {before: func(s *signing) { s.query = "?a-b=2&a=x+y%2F~&a=%2A" }, want: ok},
		"15 minutes old":        {before: func(s *signing) { s.skew = -signatureLife }, want: ok},
		"15 minutes early":      {before: func(s *signing) { s.skew = signatureLife }, want: ok},
		"global host":           {before: func(s *signing) { s.host, s.region = globalSTSHost, "us-east-1" }, want: ok},

		"too old":                   {before: func(s *signing) { s.skew = -signatureLife - time.Second }, want: mismatch},
		"too early":                 {before: func(s *signing) { s.skew = signatureLife + time.Second }, want: mismatch},
		"global host, local region": {before: func(s *signing) { s.host = globalSTSHost }, want: mismatch},
		"other region":              {before: func(s *signing) { s.region = "us-east-1" }, want: mismatch},
		"other service":             {before: func(s *signing) { s.service = "ec2" }, want: mismatch},
		"other secret":              {before: func(s *signing) { s.SecretAccessKey = other.SecretAccessKey }, want: mismatch},
		"other token":               {before: func(s *signing) { s.SessionToken = other.SessionToken }, want: invalid},
		"no token":                  {before: func(s *signing) { s.SessionToken = "" }, want: invalid},
		"unknown key":               {before: func(s *signing) { s.AccessKeyID = "unknown" }, want: invalid},
		"other action":              {before: func(s *signing) { s.body = "Action=Nothing&Version=2011-06-15" }, want: "400 InvalidAction"},

		"changed body": {after: func(r *http.Request) {
			r.Body = io.NopCloser(strings.NewReader("Version=2011-06-15&Action=GetCallerIdentity"))
		}, want: mismatch},
		"changed header":   {after: header("X-Audience", "cluster two"), want: mismatch},
		"repeated header":  {after: func(r *http.Request) { r.Header.Add("X-Audience", "two") }, want: mismatch},
		"changed host":     {after: func(r *http.Request) { r.Host = "sts.example" }, want: mismatch},
		"changed query":    {after: func(r *http.Request) { r.URL.RawQuery = "a=1" }, want: mismatch},
		"changed date":     {after: header("X-Amz-Date", f.now().Add(time.Second).Format(dateLayout)), want: mismatch},
		"changed token":    {after: header("X-Amz-Security-Token", other.SessionToken), want: invalid},
		"no date":          {after: header("X-Amz-Date", ""), want: "400 IncompleteSignature"},
		"half a signature": {after: header("Authorization", algorithm+" Signature=00"), want: "400 IncompleteSignature"},
		"no signature":     {after: header("Authorization", ""), want: "403 MissingAuthenticationToken"},
	} {
		t.Run(name, func(t *testing.T) {
			r := f.signed(t, tc.before)
			if tc.after != nil {
				tc.after(r)
			}
			status, body := f.send(t, r)
			var reply struct{ Error struct{ Code string } }
			check(t, xml.Unmarshal(body, &reply))
			equal(t, "outcome", fmt.Sprint(status, " ", reply.Error.Code), tc.want)
		})
	}
}

func TestCallerIdentity(t *testing.T) {
	f := start(t)
	for _, tc := range []struct {
		who         Principal
		arn, userID string
	}{
		{Principal{Role: "team/node", Session: "i-1"}, "arn:aws:sts::111122223333:assumed-role/node/i-1", `^AROA\w{17}:i-1$`},
		{Principal{Partition: "aws-cn", Account: "444455556666", Role: "r", Session: "s"}, "arn:aws-cn:sts::444455556666:assumed-role/r/s", `:s$`},
		{Principal{User: "ada"}, "arn:aws:iam::111122223333:user/ada", `^AIDA\w{17}$`},
	} {
		creds := f.NewCredentials(tc.who)
		out, err := sts.NewFromConfig(f.config(creds)).GetCallerIdentity(t.Context(), nil)
		check(t, err)
		equal(t, "ARN", *out.Arn, tc.arn)
		equal(t, "account", *out.Account, strings.Split(tc.arn, ":")[4])
		equal(t, "user ID "+*out.UserId, regexp.MustCompile(tc.userID).MatchString(*out.UserId), true)
		equal(t, "has a token", creds.SessionToken != "", tc.who.User == "")
	}
}

func TestSTSAnswersInJSONWhenAsked(t *testing.T) {
	f := start(t)
	r := f.signed(t, nil)
	r.Header.Set("Accept", jsonType)
	_, body := f.send(t, r)
	var reply map[string]map[string]map[string]string
	check(t, json.Unmarshal(body, &reply))
	equal(t, "account", reply["GetCallerIdentityResponse"]["GetCallerIdentityResult"]["Account"], f.account)
}

func TestRegionDefaults(t *testing.T) {
	for region, want := range map[string]string{
		"us-east-1":     "aws ip-10-0-0-1.ec2.internal",
		"cn-north-1":    "aws-cn ip-10-0-0-1.cn-north-1.compute.internal",
		"us-gov-west-1": "aws-us-gov ip-10-0-0-1.us-gov-west-1.compute.internal",
	} {
		c := New(Options{Region: region})
		equal(t, region, c.partition+" "+c.PrivateDNSName(netip.MustParseAddr("10.0.0.1")), want)
	}
}
