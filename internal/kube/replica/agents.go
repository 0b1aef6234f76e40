package replica

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"

	pb "github.com/kubeletca/kubelet-ca/proto/kubeletca/v1"
)

const (
	// maxPacked stays under Kubernetes' 256 KiB for an object's annotations. 5,000 agents take about 40 KiB.
	maxPacked   = 240 << 10
	maxUnpacked = 32 << 20
)

// Agents are the agents that have checked in lately, by node name.
type Agents map[string]Agent

// An Agent is its last report.
type Agent struct {
	Seen     int64            `json:"t"` // Unix seconds
	Mode     pb.AgentMode     `json:"m"`
	Order    string           `json:"o,omitempty"`
	Progress pb.OrderProgress `json:"p,omitempty"`
}

// MergeAgents returns each agent's latest report to any replica, and whether every replica's list could be read.
func MergeAgents(replicas []Status) (merged Agents, complete bool) {
	merged, complete = Agents{}, true
	for i := range replicas {
		complete = complete && replicas[i].Agents != nil
		for node, agent := range replicas[i].Agents {
			if old := merged[node]; agent.Seen > old.Seen || (agent.Seen == old.Seen && agent.Progress > old.Progress) {
				merged[node] = agent
			}
		}
	}
	return merged, complete
}

// pack returns "" for a list that does not fit, which unpack reads as unknown.
func (a Agents) pack() string {
	var packed bytes.Buffer
	zip := gzip.NewWriter(&packed)
	if errors.Join(json.NewEncoder(zip).Encode(a), zip.Close()) != nil || base64.StdEncoding.EncodedLen(packed.Len()) > maxPacked {
		return ""
	}
	return base64.StdEncoding.EncodeToString(packed.Bytes())
}

func unpack(packed string) Agents {
	zip, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, bytes.NewReader([]byte(packed))))
	var agents Agents
	if err != nil || json.NewDecoder(io.LimitReader(zip, maxUnpacked)).Decode(&agents) != nil {
		return nil
	}
	return agents
}
