# build, demo and test need only Go. The other targets fetch their tools into TOOLS_DIR.
# compat, release-check and bench also build the latest release, which they take from git history.
TOOLS_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kubelet-ca
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
DIST ?= $(CURDIR)/dist
REGISTRY ?= registry.example.com
PLATFORMS ?= linux/amd64,linux/arm64,darwin/amd64,darwin/arm64
MODULE := github.com/kubeletca/kubelet-ca
HAVE_CGO := $(shell env -u CGO_ENABLED go env CGO_ENABLED)

export TOOLS_DIR
export PATH := $(TOOLS_DIR)/bin:$(PATH)
# One set of flags for every target, so that they share Go's build cache.
export CGO_ENABLED := 0
export GOFLAGS := -trimpath -buildvcs=false
# The linter caches findings with their absolute paths, so two checkouts must not share a cache.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/.lint-cache

.PHONY: build demo tools test lint generate compat e2e hosts hosts-dist release-check bench fuzz mutants dist push record-release clean

# gRPC's tracing uses templates, and with those the linker keeps every method of every type. That doubles the server.
build:
	go build -tags grpcnotrace -ldflags '-X $(MODULE)/internal/config/version.stamp=$(VERSION)' -o bin/ ./cmd/...

# Unoptimised, the demo builds much sooner.
demo:
	@test -x bin/kubelet-ca-demo || echo 'The first build takes a few minutes.' >&2
	@go build -tags grpcnotrace -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o bin/ ./cmd/kubelet-ca-demo
	@bin/kubelet-ca-demo --dir bin/demo

tools:
	@for suite in $(SUITES); do test/tools/install.sh "$$suite" || exit 1; done

# These are most of what the race detector has to compile, and the tests spend little time in them.
QUICKLY := -gcflags=all=-dwarf=false $(foreach big,k8s.io/... github.com/aws/aws-sdk-go-v2/service/...,'-gcflags=$(big)=-N -l -dwarf=false')

# lint runs go vet, which would otherwise analyse every dependency again for each set of flags.
test:
	CGO_ENABLED=$(HAVE_CGO) go test -vet=off -timeout 30m $(if $(filter 1,$(HAVE_CGO)),-race $(QUICKLY)) $(TESTFLAGS) ./...

GENERATED := proto/kubeletca/v1/*.pb.go docs/commands.md docs/configuration.md docs/refusals.md deploy/manifests/*.yaml deploy/helm/kubelet-ca/values.schema.json
RENDER := helm template kubelet-ca deploy/helm/kubelet-ca --namespace kube-system --values deploy/manifests/values.yaml

generate:
	test/tools/install.sh lint
	buf generate --template proto/buf.gen.yaml
	go run ./internal/cli/docgen docs deploy/helm/kubelet-ca/values.schema.json
	$(RENDER) >deploy/manifests/kubelet-ca.yaml
	$(RENDER) --set metricsServer.enabled=true >deploy/manifests/kubelet-ca-with-metrics-server.yaml

lint:
	@before=$$(cksum $(GENERATED)); $(MAKE) --no-print-directory generate && \
		{ [ "$$before" = "$$(cksum $(GENERATED))" ] || { echo 'generated files were out of date; commit them' >&2; exit 1; }; }
	actionlint
	buf lint
	buf format --diff --exit-code
	go mod tidy -diff
	go run ./test/crowded cmd server client pkiutil internal deploy test
	golangci-lint run ./...
	cd deploy/dist && golangci-lint run ./...

# These tests are slow and seldom break, so only release-check runs them.
SELDOM := '^Test(EveryPlatform|RPM|NewestKubernetes|OldestKubernetes|Upgrade|Rebuild|Join|OwnMetricsServer|ApproveOnly)$$'

e2e: build
	test/tools/install.sh e2e
	go test -vet=off -tags e2e -count 1 -timeout 40m -p 2 -parallel 3 -skip '^TestEveryPlatform$$' $(TESTFLAGS) ./test/e2e ./test/kubeadm ./test/dist
	go test -vet=off -tags e2e -count 1 -timeout 40m -parallel 9 $(TESTFLAGS) ./test/faults
	go test -vet=off -tags e2e -count 1 -run '^TestSecret|OpenSSL' $(TESTFLAGS) ./server/internal/keyset ./server
	cd deploy/dist && go test ./...

compat: build
	test/tools/install.sh compat
	go test -vet=off -tags e2e -count 1 -timeout 10m $(TESTFLAGS) ./test/compat

# The version is above the one that the releases are built as, so that the hosts can upgrade to it.
hosts-dist:
	$(MAKE) --no-print-directory dist DIST=$(CURDIR)/bin/dist VERSION=v0.1.1 REGISTRY=registry.example.com PLATFORMS=linux/$$(go env GOARCH)

# One of these tests builds, and has another home folder.
TEST_HOSTS := GOCACHE=$$(go env GOCACHE) GOMODCACHE=$$(go env GOMODCACHE) go test -vet=off -tags e2e -count 1 -timeout 90m -parallel 12 -v

hosts: hosts-dist
	test/tools/install.sh hosts
	$(TEST_HOSTS) -skip $(SELDOM) $(TESTFLAGS) ./test/hosts

release-check: hosts-dist
	test/tools/install.sh release-check
	$(TEST_HOSTS) -p 1 -run $(SELDOM) $(TESTFLAGS) ./test/hosts ./test/dist

bench: build
	test/tools/install.sh bench
	go test -vet=off -tags e2e -count 1 -timeout 90m -v $(TESTFLAGS) ./test/bench

FUZZTIME ?= 2m
fuzz:
	@grep -r --include '*_test.go' -o '^func Fuzz[A-Za-z]*' . | sed 's|/[^/]*:func | |' | while read -r dir name; do \
		echo "$$dir $$name"; go test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 5s "$$dir" || exit 1; \
	done

GUARDED := $(addprefix internal/,audit machine policy proof kube/bundle kube/hold kube/joined kube/noderecord) $(addprefix internal/provider/,aws clusterapi ranges sources static) \
	$(addprefix internal/provider/aws/,kmskey membership stsverify) \
	$(addprefix server/internal/,admin agents ca cluster csr identity issuance joins keyset rotation)
mutants:
	go run ./test/mutate -tests server,client,internal/cli $(GUARDED)

dist push:
	cd deploy/dist && go run . -root ../.. -out "$(DIST)" -version "$(VERSION)" -platforms "$(PLATFORMS)" -registry "$(REGISTRY)" $(if $(filter push,$@),-push)

record-release:
	test/released/record.sh "$(COMMIT)"

clean:
	rm -rf bin dist
