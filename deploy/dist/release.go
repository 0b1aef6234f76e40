package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

const (
	module   = "github.com/kubeletca/kubelet-ca"
	homepage = "https://" + module
	license  = "Apache-2.0"
)

// A release is one run's inputs, and where it works.
type release struct {
	root      string
	version   version
	platforms []platform
	// registry starts the name of each image.
	registry string
	pushing  bool
	// date is every timestamp in every artifact.
	date time.Time

	// staged holds the artifacts until all are made, and scratch holds all else.
	staged, scratch string
	images          map[program]builtImage
}

// write changes nothing in out unless every artifact can be made.
func (r *release) write(ctx context.Context, out string) (err error) {
	if out, err = filepath.Abs(out); err != nil {
		return err
	}
	if err := os.MkdirAll(out, 0o755); err != nil {
		return err
	}
	// Inside out, so that publishing is a rename.
	if r.scratch, err = os.MkdirTemp(out, ".dist-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(r.scratch)) }()
	r.staged = filepath.Join(r.scratch, "staged")
	if err := os.Mkdir(r.staged, 0o700); err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{
		r.buildBinaries, r.buildSBOM, r.buildPackages, r.buildImages, r.buildChart, r.buildManifests, r.listDigests, r.push,
	} {
		if err := errors.Join(step(ctx), ctx.Err()); err != nil {
			return err
		}
	}
	return publish(r.staged, out, os.Stdout)
}

// artifact returns where an artifact is staged.
func (r *release) artifact(name program, suffix string) string {
	return filepath.Join(r.staged, fmt.Sprintf("%s_%s%s", name, r.version.tag, suffix))
}

// create makes a file of all that write writes.
func create(path string, write func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err := errors.Join(write(file), file.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", filepath.Base(path), err)
	}
	return nil
}
