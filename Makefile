GOLANGCI_LINT_VERSION := v2.15.0
TYPESCRIPT_VERSION := 7.1.2
BIOME_VERSION := 2.6.11
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/couchflow-tools
GOLANGCI_LINT := $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
SCRIPT_TOOLS := $(TOOLS)/typescript-$(TYPESCRIPT_VERSION)-biome-$(BIOME_VERSION)
TSC := $(SCRIPT_TOOLS)/node_modules/.bin/tsc
BIOME := $(SCRIPT_TOOLS)/node_modules/.bin/biome

# For example: make test PACKAGES=./sink/... TESTFLAGS='-run Conformance -v'
PACKAGES ?= ./...
TESTFLAGS ?=
# For example: make bench BENCH='table|mapped' BENCHFLAGS='-rounds 5'
BENCH ?= .
BENCHFLAGS ?=
SOAKFLAGS ?= -for 10m

WITH_SERVERS := go run ./internal/testutil/testserver/withservers

.PHONY: test bench soak lint lint-script format-script

# Runs every test with the race detector, against real servers.
test:
	$(WITH_SERVERS) go test -race -count=1 -timeout=30m $(TESTFLAGS) $(PACKAGES)

# docs/performance.md describes these two.
bench:
	$(WITH_SERVERS) go test ./test/bench -run '^$$' -bench 'Workloads/($(BENCH))' -benchtime 1x -timeout 0 $(BENCHFLAGS)

soak:
	$(WITH_SERVERS) go test ./test/soak -run Soak -count=1 -v -timeout 0 $(SOAKFLAGS)

# The import rules are in .golangci.yml, under depguard.
lint: $(GOLANGCI_LINT) lint-script
	@unformatted=$$(gofmt -l .); test -z "$$unformatted" || { echo "needs gofmt: $$unformatted"; exit 1; }
	@! git ls-files | grep -iE '(^|/)(con|prn|aux|nul|com[1-9]|lpt[1-9])([./]|$$)' || { echo "go get refuses these names, which Windows reserves"; exit 1; }
	go vet ./...
	CGO_ENABLED=0 go build ./...
	go mod tidy -diff
	$(GOLANGCI_LINT) run

lint-script: $(TSC)
	$(TSC) --project jobs/dashboard
	cd jobs/dashboard && $(BIOME) ci --error-on-warnings

format-script: $(TSC)
	cd jobs/dashboard && $(BIOME) check --write

$(TSC):
	npm install --prefix $(SCRIPT_TOOLS) --ignore-scripts --no-audit --no-fund typescript@$(TYPESCRIPT_VERSION) @biomejs/biome@$(BIOME_VERSION)

$(GOLANGCI_LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
