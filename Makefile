NATS_SERVER := $(CURDIR)/target/tools/nats-server
# The paths below assume cargo's usual folder.
export CARGO_TARGET_DIR := $(CURDIR)/target

# With UNOPTIMISED=1, the package, the demo and the checks use what `make test` builds, and so compile nothing more.
ifdef UNOPTIMISED
export NEAP_BUILT := $(CURDIR)/target/debug
compile = cargo build --locked --workspace --lib --bins --tests
else
export NEAP_BUILT := $(CURDIR)/target/release
compile = cargo build --release --locked $(addprefix --package=,$(1))
endif

.PHONY: build deb demo test test-dashboard test-api test-torch test-recipes test-llama test-systemd test-squeeze test-skips
.PHONY: test-python
.PHONY: lint break-rules chaos fuzz gpu-check nats-server nats-server-current optimised
.PHONY: bench bench-scale bench-soak bench-gateway bench-routing bench-images

# neap looks for nats-server beside itself.
build: nats-server
	$(call compile,neap)
	ln -sf ../tools/nats-server "$(NEAP_BUILT)/nats-server"

# Needs dpkg-dev.
deb:
	$(call compile,neap)
	rm -f target/deb/neap_*.deb target/deb/neap-slurm_*.deb
	scripts/make-deb "$(NEAP_BUILT)/neap" target/deb

demo: build
	scripts/demo

test: nats-server nats-server-current
	scripts/list-skips cargo test --workspace --locked

# Needs Python 3.11 or later.
test-skips:
	tests/outside/run tests/outside/test_skips.py

# Needs Python 3.10 or later, with venv. PYTHON names another interpreter.
test-python: build
	python/tests/run

# Needs Python 3.10 or later, llama-server or micromamba, and the Hugging Face hub.
test-llama: build
	tests/llama/run $(REPLIES)

# Needs Python 3.11 or later, and Chromium.
test-dashboard: build
	$(call compile,nvml-stand-in)
	tests/outside/run tests/outside/dashboard

# Needs Python 3.11 or later, and promtool.
test-api: build
	$(call compile,nvml-stand-in)
	tests/outside/run tests/outside/test_openapi.py tests/outside/test_metrics.py

# Needs Python 3.11 or later. Without torchrun on PATH, it fetches PyTorch.
test-torch: build
	scripts/get-torch target/torch
	PATH="$$PATH:$(CURDIR)/target/torch/bin" tests/outside/run -s tests/outside/test_torchrun.py

# Needs the same, g++, iproute2, and root or user namespaces. Ray listens on every interface, so it gets only loopback.
test-recipes: build
	scripts/get-torch target/recipes tests/outside/frameworks.txt
	tests/outside/run --set-up
	unshare --map-root-user --net sh -ec 'ip link set lo up; PATH="$(CURDIR)/target/recipes/bin:$$PATH" \
		tests/outside/run tests/outside/test_recipes.py tests/outside/test_torchrun.py'

on_machines = python3 -B tests/systemd/main.py "$(NEAP_BUILT)/neap" target/deb/neap_*.deb "$(NATS_SERVER)-current" \
	"$(NEAP_BUILT)/libnvml_stand_in.so"

# Needs root on Debian, mmdebstrap, iproute2, libopenmpi-dev, libmpich-dev and Python 3.10 or later.
test-systemd: deb nats-server nats-server-current
	$(call compile,nvml-stand-in)
	$(on_machines)
	tests/end_to_end/isolation/run-booted

# Needs the same, micromamba and the Hugging Face hub. The machines cannot use a llama-server or torchrun from PATH.
test-squeeze: deb nats-server nats-server-current
	$(call compile,nvml-stand-in)
	tests/llama/run --set-up
	scripts/get-torch target/torch
	@test -d target/llama/conda/conda-meta -a -d target/torch/conda-meta || \
		{ echo "NOT RUN: put micromamba on PATH, take llama-server and torchrun off it, and remove target/torch." >&2; exit 1; }
	$(on_machines) --only squeeze

# The benchmarks ignore UNOPTIMISED.
optimised:
	$(MAKE) build UNOPTIMISED=

# Needs Python 3.10 or later, iproute2, and root or user namespaces. It names what it cannot run, and why.
bench: optimised
	PATH="$(CURDIR)/target/release:$$PATH" python3 -B bench/peers/main.py

BENCH_NODES ?= 2000
bench-scale: optimised
	cargo build --release --locked --package=bench
	target/release/bench-scheduler
	ulimit -n "$$(ulimit -Hn)" && target/release/bench-load live $(BENCH_NODES) $$((50 * $(BENCH_NODES)))
	target/release/bench-load flood 100000

# Needs skopeo, umoci, a static busybox and curl.
bench-soak: optimised
	cargo build --release --locked --package=bench
	cargo build --release --locked --example replica
	target/release/bench-load soak 30 200000

# Needs wrk and nginx.
bench-gateway: optimised
	cargo build --release --locked --example replica
	bench/gateway

# Needs skopeo, umoci, busybox, docker-registry, podman and socat.
bench-images: optimised
	bench/images

# Needs Python 3.11 or later, and TRACE: see docs/internals/performance.md.
bench-routing: build
	python3 -m venv target/routing
	target/routing/bin/pip install -q --disable-pip-version-check -r bench/routing/requirements.txt
	PATH="$(NEAP_BUILT):$$PATH" target/routing/bin/python -B bench/routing/main.py "$(TRACE)"

# Needs shellcheck, ruff, mypy, npm and systemd-analyze.
lint:
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck scripts/* packaging/postinst packaging/prerm packaging/postrm .ci/run tests/llama/run \
		tests/end_to_end/isolation/run-booted tests/outside/run python/tests/run \
		bench/gateway bench/images slurm/src/job/start.bash examples/*.sbatch examples/*/*.sh
	ruff check bench tests examples python
	ruff format --check bench tests examples python
	mypy --strict --ignore-missing-imports --cache-dir target/mypy bench/peers
	mypy --strict --ignore-missing-imports --cache-dir target/mypy bench/routing
	mypy --strict --ignore-missing-imports --cache-dir target/mypy python/src
	@# One at a time, since their names are the same. The frameworks are not installed, so their classes are Any.
	for file in examples/*/*.py; do \
		mypy --strict --ignore-missing-imports --allow-subclassing-any --cache-dir target/mypy "$$file" || exit; \
	done
	cd coordinator/dashboard && npm install --silent --no-package-lock --no-audit --no-fund && npm run --silent lint
	scripts/verify-units

break-rules:
	scripts/break-rules

# Needs iproute2, and root or user namespaces.
CHAOS_SECONDS ?= 600
chaos: build nats-server-current
	ln -sf ../tools/nats-server-current "$(NEAP_BUILT)"
	$(call compile,neap chaos)
	"$(NEAP_BUILT)/chaos" $(CHAOS_SECONDS) $(CHAOS_SEED)

# Needs a nightly Rust and cargo-fuzz. The time is for each target.
FUZZ_SECONDS ?= 30
fuzz:
	scripts/fuzz $(FUZZ_SECONDS)

# Needs an idle NVIDIA GPU.
gpu-check: build
	$(call compile,gpu-check)
	"$(NEAP_BUILT)/gpu-check"

nats-server:
	@scripts/get-nats-server "$(NATS_SERVER)"

# For clusters of servers, since three of 2.10 can fail to choose a leader.
nats-server-current:
	@scripts/get-nats-server "$(NATS_SERVER)-current" 2.12.0 sid
