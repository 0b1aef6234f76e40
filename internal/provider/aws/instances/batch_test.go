package instances

import (
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"golang.org/x/time/rate"

	"github.com/kubeletca/kubelet-ca/internal/provider/aws/membership"
	"github.com/kubeletca/kubelet-ca/internal/sim/expect"
)

// emptyAccount takes the place of the network, so that nothing is dialled.
type emptyAccount struct{}

func (emptyAccount) Do(*http.Request) (*http.Response, error) {
	const reply = "<DescribeInstancesResponse><reservationSet/></DescribeInstancesResponse>"
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(reply))}, nil
}

func TestTheLastOfAStormWaitsForNoTurn(t *testing.T) {
	for _, burst := range []int{2, 7} {
		synctest.Test(t, func(t *testing.T) {
			f := New(aws.Config{}, Options{Pacer: rate.NewLimiter(1, burst)})
			f.client = ec2.New(ec2.Options{Region: "us-west-2", BaseEndpoint: aws.String("http://127.0.0.1:1"), HTTPClient: emptyAccount{}})
			var asking sync.WaitGroup
			for range 220 {
				time.Sleep(20 * time.Millisecond)
				asking.Go(func() {
					_, err := f.Find(t.Context(), membership.ByID("i-0123456789abcdef0"))
					expect.OK(t, err)
				})
			}
			asked := time.Now()
			asking.Wait()
			if waited := time.Since(asked); waited > 2*lull {
				t.Errorf("with a burst of %d, it waited %s", burst, waited)
			}
		})
	}
}
