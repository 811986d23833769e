NATS_SERVER := $(CURDIR)/target/tools/nats-server
# The paths below assume cargo's usual folder.
export CARGO_TARGET_DIR := $(CURDIR)/target

.PHONY: build demo test test-llama bench-gateway lint break-rules chaos gpu-check nats-server nats-server-current

# neap looks for nats-server beside itself.
build: nats-server
	cargo build --release --locked
	ln -sf ../tools/nats-server target/release/nats-server

demo: build
	scripts/demo

test: nats-server nats-server-current
	cargo test --workspace --locked

# Needs Python 3.10 or later, llama-server or micromamba, and the Hugging Face hub.
test-llama: build
	tests/llama/run

# Needs wrk and nginx.
bench-gateway: build
	cargo build --release --locked --example replica
	scripts/bench-gateway

# Needs shellcheck, ruff and systemd-analyze.
lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck scripts/* .ci/run tests/llama/run
	ruff check tests
	ruff format --check tests
	scripts/verify-units

break-rules:
	scripts/break-rules

# Needs iproute2, and root or user namespaces.
CHAOS_SECONDS ?= 600
chaos: build nats-server-current
	ln -sf ../tools/nats-server-current target/release/
	cargo build --release --locked --package neap --package chaos
	target/release/chaos $(CHAOS_SECONDS) $(CHAOS_SEED)

# Needs an idle NVIDIA GPU.
gpu-check: build
	cargo build --release --locked --package gpu-check
	target/release/gpu-check

nats-server:
	@scripts/get-nats-server "$(NATS_SERVER)"

# For clusters of servers, since three of 2.10 can fail to choose a leader.
nats-server-current:
	@scripts/get-nats-server "$(NATS_SERVER)-current" 2.12.0 sid
