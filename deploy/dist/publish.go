package main

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

const sumsFile = "SHA256SUMS"

// ourLine matches a line of sumsFile that an earlier run could have written.
var ourLine = regexp.MustCompile(`(?m)^([0-9a-f]{64})  (kubelet-ca(?:-agent|-server|-chart|-manifest|-digests|-sbom)?_[\w.-]+)$`)

// publish moves the staged artifacts into out, in place of the last run's, and lists them.
func publish(staged, out string, list io.Writer) error {
	artifacts, err := os.ReadDir(staged)
	if err != nil {
		return err
	}
	var sums []byte
	names := make([]string, 0, len(artifacts)+1)
	for _, artifact := range artifacts {
		sum, err := checksum(filepath.Join(staged, artifact.Name()))
		if err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%s  %s\n", sum, artifact.Name())
		names = append(names, artifact.Name())
	}
	if err := os.WriteFile(filepath.Join(staged, sumsFile), sums, 0o644); err != nil { //nolint:gosec // A release is public.
		return err
	}
	if err := removeLastRun(out); err != nil {
		return err
	}
	var listed strings.Builder
	for _, name := range append(names, sumsFile) {
		if err := os.Rename(filepath.Join(staged, name), filepath.Join(out, name)); err != nil {
			return err
		}
		listed.WriteString(filepath.Join(out, name) + "\n")
	}
	_, err = io.WriteString(list, listed.String())
	return err
}

// removeLastRun keeps a glob such as kubelet-ca-agent_*_amd64.deb to one match.
// A file is ours only if it has a name of ours, and still has the sum that we recorded.
func removeLastRun(out string) error {
	sums, err := os.ReadFile(filepath.Join(out, sumsFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for _, line := range ourLine.FindAllStringSubmatch(string(sums), -1) {
		path := filepath.Join(out, line[2])
		if sum, err := checksum(path); err == nil && sum == line[1] {
			if err := os.Remove(path); err != nil {
				return err
			}
		}
	}
	return nil
}

func checksum(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return hex.EncodeToString(hash.Sum(nil)), errors.Join(err, file.Close())
}
