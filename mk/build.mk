# `make build`: compiles the workspace and fills build/bin and build/lib.
#
# The two folders can be moved together: the programs find each other by relative paths.
# Files are replaced by rename, so a program that runs from them keeps what it has mapped.

CARGO ?= cargo
# The bindgen of `dynamorio-sys` takes the newest libclang it finds, and misreads structs with 22.
# This is expanded in the recipes, once the set-up has installed 14.
LIBCLANG_PATH ?= $(shell cd /usr/lib/llvm-14/lib 2>/dev/null && test -e libclang.so && pwd)
COMPILE = $(LIBCLANG_PATH:%=LIBCLANG_PATH=%) $(CARGO)
CARGO_OUT := $(or $(CARGO_TARGET_DIR),target)/release

PROGRAMS := drrun dynopt dyni
CLIENTS := libdrstart.so libdynopt.so libdyntrace.so

.PHONY: build
build:
	@mkdir -p build/bin build/lib
	@set -e; \
	put() { \
	    cmp -s "$$1" "$$2" && return; \
	    cp "$$1" "$$2.$$$$" && mv -f "$$2.$$$$" "$$2"; \
	}; \
	made=$$($(COMPILE) build --locked --release --workspace --message-format=json-render-diagnostics); \
	dynamorio=$$(printf '%s\n' "$$made" | \
	    sed -n '/dynamorio-sys@/s/.*"out_dir":"\([^"]*\)".*/\1/p'); \
	put "$$dynamorio/build/lib64/release/libdynamorio.so" build/lib/libdynamorio.so; \
	for name in $(CLIENTS); do \
	    if [ -e "$(CARGO_OUT)/$$name" ]; then put "$(CARGO_OUT)/$$name" "build/lib/$$name"; fi; \
	done; \
	for name in $(PROGRAMS); do \
	    if [ -e "$(CARGO_OUT)/$$name" ]; then put "$(CARGO_OUT)/$$name" "build/bin/$$name"; fi; \
	done
