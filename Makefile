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

# There are two modules: the library, and ./test with its browser driver and fake servers.
LIBRARY_PACKAGES = $(filter-out ./test/%,$(PACKAGES))
TEST_MODULE_PACKAGES = $(patsubst ./test/%,./%,$(filter ./... ./test/%,$(PACKAGES)))

# Only the race detector needs cgo. Everything else shares one set of compiled packages.
export CGO_ENABLED = 0

WITH_SERVERS := go run ./internal/testutil/testserver/withservers
TEST_BOTH_MODULES = $(WITH_SERVERS) $(MAKE) --no-print-directory --keep-going test-library test-module
TWICE_THE_CORES = $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN))))

.PHONY: test test-full test-library test-module download bench soak lint lint-script format-script

# Runs the unit tests, and the main paths on real servers. Tests mostly wait, so more of
# them run at once than there are cores. "make lint" runs vet.
test:
	$(TEST_BOTH_MODULES) TIER='-short -vet=off -p $(TWICE_THE_CORES) -parallel 8 -timeout=10m'

# Runs every test with the race detector: also the soak, mutation, cluster and large-load tests.
test-full:
	$(TEST_BOTH_MODULES) TIER='-race -vet=off -timeout=30m' CGO_ENABLED=1

# These two targets are the steps of test and test-full. They start no servers.
test-library:
	$(if $(LIBRARY_PACKAGES),go test -count=1 $(TIER) $(LIBRARY_PACKAGES) $(TESTFLAGS),@true)

test-module: download
	$(if $(TEST_MODULE_PACKAGES),go -C test test -count=1 $(TIER) $(TEST_MODULE_PACKAGES) $(TESTFLAGS),@true)

# Some tests build the examples, and cannot reach the network while they run.
download:
	@go mod download

# docs/performance.md describes bench and soak.
bench:
	$(WITH_SERVERS) go -C test test ./bench -run '^$$' -bench 'Workloads/($(BENCH))' -benchtime 1x -timeout 0 $(BENCHFLAGS)

soak: download
	$(WITH_SERVERS) go -C test test ./soak -run Soak -count=1 -v -timeout 0 $(SOAKFLAGS)

# The import rules are in .golangci.yml, under depguard. test/lint has the rules that no linter checks.
lint: $(GOLANGCI_LINT) lint-script
	@unformatted=$$(gofmt -l .); test -z "$$unformatted" || { echo "needs gofmt: $$unformatted"; exit 1; }
	@! git ls-files | grep -iE '(^|/)(con|prn|aux|nul|com[1-9]|lpt[1-9])([./]|$$)' || { echo "go get refuses these names, which Windows reserves"; exit 1; }
	go build ./...
	go vet ./...
	go -C test vet ./...
	go mod tidy -diff
	go -C test mod tidy -diff
	$(GOLANGCI_LINT) run
	cd test && $(GOLANGCI_LINT) run
	go -C test test -count=1 ./lint

lint-script: $(TSC)
	$(TSC) --project jobs/dashboard
	cd jobs/dashboard && $(BIOME) ci --error-on-warnings

format-script: $(TSC)
	cd jobs/dashboard && $(BIOME) check --write

$(TSC):
	npm install --prefix $(SCRIPT_TOOLS) --ignore-scripts --no-audit --no-fund typescript@$(TYPESCRIPT_VERSION) @biomejs/biome@$(BIOME_VERSION)

$(GOLANGCI_LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
