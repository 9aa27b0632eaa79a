PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CARGO := $(shell command -v cargo)
# The stamps are named after the checkout, since the install is editable and a venv may be shared.
CHECKOUT := $(shell { pwd; cat pyproject.toml; } | cksum | cut -d' ' -f1)
PACKAGE := $(VENV)/installed-$(CHECKOUT)-package
DEV_TOOLS := $(VENV)/installed-$(CHECKOUT)
OLDEST_TRITON := $(VENV)/oldest-triton
AGENTS := $(VENV)/agents
TRL := $(VENV)/trl
DYNAMO := $(VENV)/dynamo
ROUTERS := $(VENV)/routers
# Tests of one file share their executors, so a file stays on one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-exhaustive test-setup lint bench

demo: $(PACKAGE)
	$(BIN)/tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sea salty?"

test: test-setup
ifdef CARGO
	cd router && cargo test --locked
endif
	$(PYTEST) -m "not slow"

test-slow: test-setup $(AGENTS)/installed $(TRL)/installed $(DYNAMO)/installed $(ROUTERS)/installed
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: test-setup
	$(PYTEST) -m exhaustive

# Bytecode is written here because under PYTHONDONTWRITEBYTECODE every new process would compile the sources again.
test-setup: $(DEV_TOOLS) $(OLDEST_TRITON)
	$(BIN)/python -m compileall -q tokenloom benchmarks tests
ifdef CARGO
	cd router && cargo build --locked
else
	@echo "cargo is not installed, so the Rust tests and those through the router are skipped"
endif

lint: $(DEV_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
ifdef CARGO
	cd router && cargo fmt --check && cargo clippy --locked --all-targets -- --deny warnings
endif

bench: $(PACKAGE)
	$(BIN)/python benchmarks/compare.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(PACKAGE): | $(BIN)/pip
	$(BIN)/pip install -e .
	rm -f $(filter-out $(DEV_TOOLS),$(wildcard $(VENV)/installed-*))
	touch $@

$(DEV_TOOLS): | $(BIN)/pip
	$(BIN)/pip install -e ".[all,dev]"
	$(BIN)/pip install --no-deps text-generation  # TGI's client, whose pin of huggingface-hub shuts out transformers
	rm -f $(VENV)/installed-*
	touch $@ $(PACKAGE)

# The Triton that comes with the oldest torch that we support. The tests simulate the PTX that it compiles.
$(OLDEST_TRITON): | $(DEV_TOOLS)
	$(BIN)/pip install --no-deps --target $@ "triton==3.6.*"

# Agent frameworks, in an environment of their own since their pins clash with ours. TRL brings real chat templates.
$(AGENTS)/installed: | $(DEV_TOOLS)
	$(BIN)/python -m venv $(AGENTS)
	$(AGENTS)/bin/pip install openai-agents langchain langchain-openai "pydantic-ai-slim[openai,anthropic]" litellm
	$(AGENTS)/bin/pip install --no-deps trl
	touch $@

# TRL's trainer, and what it needs beyond the environment's own packages. Only its tests put this folder on the path.
$(TRL)/installed: | $(DEV_TOOLS)
	$(BIN)/pip install --no-deps --upgrade --target $(TRL) "trl>=1.21" datasets dill multiprocess pandas pyarrow python-dateutil six xxhash
	touch $@

# NVIDIA Dynamo, which the tests put on the path of its frontend and our workers. One of its dependencies, a simulator,
# downloads from outside the package index. So none is installed, and pyzmq is the only one that the tests lack.
$(DYNAMO)/installed: | $(DEV_TOOLS)
	$(BIN)/pip install --no-deps --upgrade --target $(DYNAMO) ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1 pyzmq
	touch $@

# The router that the tests put before two servers, in an environment of its own.
$(ROUTERS)/installed: | $(DEV_TOOLS)
	$(BIN)/python -m venv $(ROUTERS)
	$(ROUTERS)/bin/pip install "vllm-router==0.1.17"
	touch $@
