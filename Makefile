# `make figures` and `make test` each install what they need. `make help` lists the rest.

.DEFAULT_GOAL := help
.NOTPARALLEL:
# build/tools holds only the compilers that the machine lacks: see scripts/toolchain.
export PATH := $(CURDIR)/build/tools/bin:$(PATH)
ENV := build/env/bin
SNAKEMAKE := PATH="$(CURDIR)/$(ENV):$$PATH" snakemake
CARGO_FLAGS := --release --locked --workspace

include mk/build.mk
include mk/install.mk

.PHONY: help setup setup-test figures benchmarks data test test-rust suites lint format lock

help:
	@echo "make build        build drrun, dynopt, dyni and the clients into build/"
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1 \2/p' $(MAKEFILE_LIST) | \
	    while read -r target text; do printf 'make %-12s %s\n' "$$target" "$$text"; done

setup: ## install what the build and the study need
	@scripts/setup

setup-test:
	@scripts/setup test programs

figures: setup build ## run the default study into results/
	$(SNAKEMAKE) --cores all

benchmarks: setup build ## measure the costs, and run the long reliability checks
	$(SNAKEMAKE) --cores all benchmarks

data: setup ## copy the samples in results/ to data/current, and redraw its figures
	$(ENV)/dynopt-eval publish

test: setup-test build ## run the linters and every test
	@scripts/test

# Tests need every crate compiled again, to unwind. Only these run long enough to repay optimizing.
OPTIMIZED := dynopt-optimizer dynopt-verifier iced-x86
test-rust:
	$(COMPILE) test $(CARGO_FLAGS) --config profile.release.opt-level=0 \
	    $(OPTIMIZED:%=--config profile.release.package.%.opt-level=2)

suites: setup-test build ## run other projects' test suites on optimized processes
	$(ENV)/python -m dynopt_eval.suites

lint: setup ## check formatting, lints and types
	$(CARGO) fmt --all --check
	$(COMPILE) clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(ENV)/ruff format --check
	$(ENV)/ruff check
	$(ENV)/mypy
	$(SNAKEMAKE) --lint
	PATH="$(CURDIR)/$(ENV):$$PATH" snakefmt --check Snakefile workflows/rules

format: setup ## format all sources
	$(CARGO) fmt --all
	$(ENV)/ruff check --fix-only
	$(ENV)/ruff format
	PATH="$(CURDIR)/$(ENV):$$PATH" snakefmt Snakefile workflows/rules

lock: setup ## update locks/ after a change to the dependencies
	scripts/lock
