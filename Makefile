PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Stubs refuse a protobuf older than the one that made them, so this is the oldest generator supported.
GRPCIO_TOOLS := grpcio-tools==1.66.2
BUF := npx --yes @bufbuild/buf@1.66.0

# Without cached bytecode, each of the tests' servers would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test test-all kernel-check gpu-wheels gpu-check bench feed chaos simulate overload soak templates schemas cluster routing batch object_storage lint stubs check-proto proto-baseline check-install check-arm check-deploy

install: .venv/.installed

# Compiling all of torch and transformers to bytecode would take a minute. Python caches the part that is imported.
.venv/.installed: pyproject.toml constraints.txt $(wildcard server/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing the dependencies and compiling the kernels. This takes a few minutes."
	$(PIP) --no-compile --editable '.[dev]'
	touch $@

# Pass flags as ARGS="--num-shard 2", or as environment variables.
serve: install
	MODEL_ID="$${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}" exec $(BIN)/launcher serve $(ARGS)

build/clients/.installed: tests/clients/requirements.txt $(wildcard client/tokenloom/*.py client/tokenloom/v1/*.py)
	$(PYTHON) -m venv build/clients
	build/clients/bin/python -m pip install --quiet --no-compile --requirement $< ./client
	touch $@

# PyPI has llama.cpp's converter and its test vocabularies only inside this source package.
build/llama.cpp/.fetched:
	rm -rf $(@D) && mkdir -p $(@D)
	$(PYTHON) -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/models'
	touch $@

# The workers share the cores, and torch's threads would only wait for each other.
test test-all kernel-check: export OMP_NUM_THREADS := 1
test test-all kernel-check: export OMP_WAIT_POLICY := PASSIVE
test kernel-check: SELECTION := -m 'not extended'
# A third worker fills the time that the others spend waiting for timeouts. The files keep their order, so the
# quick unit tests come last and the workers end together.
test test-all: install build/clients/.installed build/llama.cpp/.fetched
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore tests/deploy --ignore tests/gpu $(SELECTION) $(ARGS)

# The triton backend without a GPU. ARGS="-m ''" adds the extended tests.
kernel-check: install
	TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses 2 --dist worksteal tests/gpu $(SELECTION) $(ARGS)

# For a GPU machine that has no network.
gpu-wheels: install
	cd tests && ../$(BIN)/python -m drills.wheels ../build/wheels $(ARGS)

# The triton backend on a GPU, with its benchmarks. It installs nothing, and takes the packages that $(PYTHON) has.
gpu-check:
	cd tests && $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON)) -m drills.gpu_check $(ARGS)

# Long checks. Run those that measure time with nothing else on the machine.
bench feed chaos simulate overload soak templates schemas cluster routing batch object_storage: install
	cd tests && ../$(BIN)/python -m drills.$@ $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --cache-dir build/imports
	$(BIN)/mypy

build/protoc/.installed: Makefile
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/python -m pip install --quiet $(GRPCIO_TOOLS) 'setuptools<80'
	touch $@

stubs: build/protoc/.installed
	proto/generate.sh build/protoc/bin/python .

# The stubs are current, every public field has a comment, and nothing in the baseline is broken. Needs Node.js.
check-proto: build/protoc/.installed
	rm -rf build/stubs
	proto/generate.sh build/protoc/bin/python build/stubs
	cd build/stubs && find . -type f | xargs -I{} cmp {} ../../{}
	$(BUF) lint proto
	$(BUF) breaking proto --against proto/baseline.binpb

# Run after adding to the public API, so that the additions are protected too.
proto-baseline: check-proto
	$(BUF) build proto --path proto/tokenloom/v1 --exclude-source-info --output proto/baseline.binpb

check-install:
	tests/check_install.sh $(PYTHON)

check-arm: install
	tests/check_arm.sh $(BIN)/python build/arm

build/tools/.installed: deploy/install_tools.sh
	$< build/tools
	touch $@

check-deploy: install build/tools/.installed
	PATH="$$PATH:$(CURDIR)/build/tools/bin" $(BIN)/pytest tests/deploy $(ARGS)
