# Each target first installs what it needs, and says so (scripts/setup).
SHELL := bash
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin

VERSION := $(shell scripts/version)
IMAGE ?= localhost/laneway:$(VERSION)
DOCKER ?= docker

# One set of features everywhere, the Dockerfile included, so that no profile compiles anything twice.
# The Python package is built by maturin.
CARGO_FLAGS := --release --locked --workspace --exclude laneway-python
PROGRAMS := laneway laneway-operator laneway-agent laneway-ps
BIN := $(or $(CARGO_TARGET_DIR),target)/release
CARGO_TEST := cargo test $(CARGO_FLAGS) --no-fail-fast --config "target.'cfg(unix)'.runner = ['$(CURDIR)/scripts/run-test']"
VENV := $(CURDIR)/.tools/venv/bin
WHEELS := $(or $(CARGO_TARGET_DIR),target)/wheels
PYTEST := LANEWAY_TEST_BIN=$(abspath $(BIN)) $(VENV)/pytest
VLLM := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/laneway/vllm
VLLM_PD := tests/lab/isolated $(VLLM)/conda/bin/python tests/lab/vllm_pd.py $(VLLM)
SCRIPTS = $(shell grep -rlE '^.!/.*\b(ba)?sh$$' .ci scripts tests)

.PHONY: build demo wheel wheel-dev install-wheel lint test test-lab test-python test-compat test-torch test-gpu test-vllm test-wheels chaos bench image dist
.PHONY: release lint-release cross-check test-release
.NOTPARALLEL:

build: setup-build
	cargo build $(CARGO_FLAGS)

# Only the programs that the demo runs, in the dev profile, which optimises just the data path.
demo: setup-build
	cargo build $(filter-out --release,$(CARGO_FLAGS)) $(PROGRAMS:%=--bin %)
	$(dir $(BIN))debug/laneway demo

wheel: setup-wheel
	rm -f $(WHEELS)/laneway-*.whl
	$(VENV)/python scripts/wheel_backend.py
	MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 $(VENV)/maturin build --release --interpreter $(VENV)/python

# In a target directory of its own, since its programs have the names of those with verbs.
wheel-dev: setup-wheel
	rm -f $(WHEELS)/laneway_dev-*.whl
	cd cli && $(VENV)/maturin build --release --target-dir $(abspath $(dir $(BIN)))/no-verbs --out $(abspath $(WHEELS))

install-wheel: wheel
	$(VENV)/pip install --quiet --force-reinstall --no-deps $(WHEELS)/laneway-*.whl

lint: setup-lint
	cargo fmt --all --check
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	scripts/module_cycles.py
	shellcheck $(SCRIPTS)
	helm lint --strict --quiet charts/laneway
	@grep -qx 'appVersion: "$(VERSION)"' charts/laneway/Chart.yaml && ! grep -r 'image:' examples | grep -v ':$(VERSION)$$' \
		|| { echo "charts/laneway/Chart.yaml and examples/ must name version $(VERSION)" >&2; exit 1; }
	cargo clippy --release --locked --workspace --all-targets -- --deny warnings
	cargo clippy --release --locked --workspace --test compat -- --deny warnings
	cargo check --release --locked --workspace --exclude laneway-bench --no-default-features

# The long tests in guests and pods.
LAB_TESTS := pods_run_the_example chaos_over_verbs chaos_without_objects verbs::steps:: verbs_bulk::

# TEST_ARGS narrows the run, as in: make test TEST_ARGS='--test host'
test: setup-test lint build $(if $(TEST_ARGS),,test-python)
	tests/lab/prepare
	$(CARGO_TEST) $(or $(TEST_ARGS),-- $(LAB_TESTS:%=--skip %))

# First the tests of the API alone once more, on the oldest Kubernetes that the chart claims.
test-lab: setup-lab build
	tests/lab/prepare
	PATH="$(CURDIR)/.tools/oldest-kubernetes/bin:$$PATH" $(CARGO_TEST) --test cluster -- chart:: chart_values:: conformance:: manifests:: nodes::
	$(CARGO_TEST) --test cluster -- $(LAB_TESTS)

test-python: setup-test build install-wheel
	$(PYTEST) $(PYTEST_ARGS)

# Each release in tests/compat/releases together with today's build. COMPAT_ARGS narrows the run, as in: COMPAT_ARGS=mixed
test-compat: setup-test build install-wheel
	tests/lab/prepare
	cut -d ' ' -f 2 tests/compat/releases | xargs -n 1 tests/compat/build
	$(CARGO_TEST) --test compat $(COMPAT_ARGS)

test-torch: setup-torch build install-wheel
	$(PYTEST) -m torch $(PYTEST_ARGS)

test-gpu: setup-gpu build install-wheel
	$(PYTEST) -m gpu $(PYTEST_ARGS)

# The wheel in vLLM's own environment, outside the checkout. UCX runs beside it, and its requests may fail (status 3).
test-vllm: setup-vllm build wheel
	tests/lab/vllm-env $(VLLM)
	$(VLLM)/conda/bin/python -m pip install --quiet --force-reinstall --no-deps $(WHEELS)/laneway-*.whl
	$(VLLM_PD) LANEWAY --laneway $(abspath $(BIN))/laneway
	$(VLLM_PD) UCX || test $$? = 3

test-wheels: setup-test wheel wheel-dev
	LANEWAY_TEST_WHEELS=$(abspath $(WHEELS)) $(PYTEST) -m wheels $(PYTEST_ARGS)

# The long form of the chaos runs. LANEWAY_SEED repeats one.
chaos: export LANEWAY_CHAOS_TCP_FAULTS ?= 1100
chaos: export LANEWAY_CHAOS_MODEL_FAULTS ?= 1000
chaos: export LANEWAY_CHAOS_VERBS_FAULTS ?= 110
chaos: setup-test build
	$(CARGO_TEST) --test cluster -- chaos --nocapture

# BENCH_ARGS narrows the run, as in: make bench BENCH_ARGS='reset silence --faults 50'
bench: setup-bench setup-torch build install-wheel
	$(VENV)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct config.json model.safetensors
	scripts/as-root $(BIN)/laneway-bench --python $(VENV)/python --chart $(BIN)/performance.svg $(BENCH_ARGS)

image:
	$(DOCKER) build --tag $(IMAGE) .

dist: setup-build
	cargo build $(CARGO_FLAGS) $(PROGRAMS:%=--bin %) --bin kubectl-laneway
	cargo build --release --locked --package laneway-c
	scripts/dist

release: setup-release
	cargo build $(CARGO_FLAGS) $(PROGRAMS:%=--bin %) --bin kubectl-laneway
	cargo build --release --locked --package laneway-c
	DOCKER=$(DOCKER) scripts/release

lint-release: setup-release
	.tools/release/bin/actionlint
	.tools/release/bin/cargo-deny --locked check licenses sources

cross-check: setup-cross
	scripts/cross-check

# The image is the lab's, so no registry is needed.
test-release: setup-test build install-wheel
	scripts/as-root tests/lab/build-image $(BIN)/image
	IMAGE_ARCHIVE=$(BIN)/image/image.tar REGISTRY=localhost $(MAKE) release
	LANEWAY_TEST_RELEASE=$(CURDIR)/dist/release $(CARGO_TEST) --test cluster -- --ignored the_released_files
	LANEWAY_TEST_WHEELS=$(CURDIR)/dist/release $(PYTEST) -m wheels $(PYTEST_ARGS)

setup-%:
	@scripts/setup $*
