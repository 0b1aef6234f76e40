// Package host is for reading and changing one host: its files, its addresses and its kubelet's set-up.
//
// The agent links these packages, so they use no Kubernetes client.
package host
