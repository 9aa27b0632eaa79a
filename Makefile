PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CARGO := $(shell command -v cargo)
# One stamp for each checkout, since the install is editable and a venv may be shared.
INSTALLED := $(VENV)/installed-$(shell { pwd; cat pyproject.toml; } | cksum | cut -d' ' -f1)

.PHONY: demo test lint bench

demo: $(INSTALLED)
	$(BIN)/tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sea salty?"

test: $(INSTALLED) $(VENV)/oldest-triton
ifdef CARGO
	cd router && cargo test --locked && cargo build --locked
else
	@echo "cargo is not installed, so the Rust tests and those through the router are skipped"
endif
	$(BIN)/python -m compileall -q tokenloom benchmarks tests  # or under PYTHONDONTWRITEBYTECODE, every worker would
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
ifdef CARGO
	cd router && cargo fmt --check && cargo clippy --locked --all-targets -- --deny warnings
endif

bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py

$(INSTALLED):
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[all,dev]"
	$(BIN)/pip install --no-deps text-generation  # TGI's client, whose pin of huggingface-hub shuts out transformers
	rm -f $(VENV)/installed-*
	touch $@

# The one that comes with the oldest torch that we support. The tests simulate the PTX that it compiles.
$(VENV)/oldest-triton: | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ "triton==3.6.*"
