// Command dist builds a release of kubelet-ca: binaries, packages, images, the chart, the
// manifests, an SBOM and their checksums. One source tree, version and Go release always give the same bytes.
//
// It is a module of its own, so that packaging adds nothing to the product's dependencies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}

func run() error {
	root := flag.String("root", "../..", "the source tree")
	out := flag.String("out", "", "the directory for the artifacts (required)")
	stamp := flag.String("version", "devel", "the version, as git describe prints it")
	platforms := flag.String("platforms", runtime.GOOS+"/"+runtime.GOARCH, "OS/ARCH pairs, separated by commas")
	registry := flag.String("registry", exampleRegistry, "where the images will be pushed, which starts their names")
	push := flag.Bool("push", false, "also push the images and the chart to the registry")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if *out == "" {
		return errors.New("-out is required")
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := &release{root: *root}
	var err error
	if r.registry, err = parseRegistry(*registry); err != nil {
		return err
	}
	if r.version, err = parseVersion(*stamp); err != nil {
		return err
	}
	if r.platforms, err = parsePlatforms(*platforms); err != nil {
		return err
	}
	if r.pushing = *push; r.pushing && (r.registry == exampleRegistry || len(r.linux()) == 0) {
		return errors.New("pushing needs your own REGISTRY, and a Linux platform")
	}
	if r.date, err = sourceDate(ctx, r.root); err != nil {
		return err
	}
	return r.write(ctx, *out)
}
