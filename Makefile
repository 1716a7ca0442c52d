# Each target first installs what it needs, and says so (scripts/setup).
SHELL := bash
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin

VERSION := $(shell scripts/version)
IMAGE ?= localhost/laneway:$(VERSION)
DOCKER ?= docker

# One profile and one set of features everywhere, the Dockerfile included, so that nothing is compiled twice.
CARGO_FLAGS := --release --locked --workspace
BIN := $(or $(CARGO_TARGET_DIR),target)/release
SCRIPTS = $(shell grep -rlE '^.!/.*\b(ba)?sh$$' .ci scripts tests)

.PHONY: build demo lint test image dist
.NOTPARALLEL:

build: setup-build
	cargo build $(CARGO_FLAGS)

demo: build
	$(BIN)/laneway demo

lint: setup-lint
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	helm lint --strict --quiet charts/laneway
	@grep -qx 'appVersion: "$(VERSION)"' charts/laneway/Chart.yaml && ! grep -r 'image:' examples | grep -v ':$(VERSION)$$' \
		|| { echo "charts/laneway/Chart.yaml and examples/ must name version $(VERSION)" >&2; exit 1; }
	cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings
	cargo check $(CARGO_FLAGS) --no-default-features

# TEST_ARGS narrows the run, as in: make test TEST_ARGS='--test host'
test: setup-test lint build
	tests/lab/prepare
	cargo test $(CARGO_FLAGS) --no-fail-fast --config "target.'cfg(unix)'.runner = ['$(CURDIR)/scripts/run-test']" $(TEST_ARGS)

image:
	$(DOCKER) build --tag $(IMAGE) .

dist: build
	scripts/dist

setup-%:
	@scripts/setup $*
