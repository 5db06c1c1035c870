# Each target sets up its own environment. Choose another Python with: make test PYTHON=python3.15
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-slow test-engine lint bench bench-details

demo: $(VENV)/.base
	$(BIN)/jreg run configs/digits.toml

test: $(VENV)/.test
	$(PYTEST) --dist loadfile --no-loadscope-reorder $(TESTS)

test-slow: $(VENV)/.test
	$(PYTEST) --dist worksteal -m slow

# With the compiler options and tile widths that users get.
test-engine: $(VENV)/.test
	JREG_TEST_PRODUCTION=1 $(PYTEST) --dist loadfile tests/engine

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench $(PEERS)/.ready
	$(BIN)/python scripts/benchmark_all.py --tables $(PEERS)/bin/python

bench-details: $(VENV)/.bench $(if $(TABLES),$(PEERS)/.ready)
	$(BIN)/python scripts/benchmark_mlp.py peers
	$(BIN)/python scripts/benchmark_mlp.py sizes
	$(BIN)/python scripts/benchmark_cnn.py
	$(BIN)/python scripts/benchmark_memory.py
	for study in members rows checkpoints processes commands; do \
		$(BIN)/python scripts/benchmark_scaling.py $$study || exit; done
	$(BIN)/python scripts/benchmark_summary.py
	$(BIN)/python scripts/benchmark_optimizers.py
	$(BIN)/python scripts/benchmark_softmax.py
	$(BIN)/python scripts/benchmark_subnetworks.py
	$(BIN)/python scripts/benchmark_lbfgs.py
	$(BIN)/python scripts/benchmark_search.py scikit-learn
	$(BIN)/python scripts/benchmark_search.py optuna
	$(BIN)/python scripts/benchmark_sparse.py peers
	$(BIN)/python scripts/benchmark_sparse.py shapes --rounds 3
	$(BIN)/python scripts/benchmark_sparse.py others --rounds 2
	$(BIN)/python scripts/benchmark_sparse.py memory
	$(BIN)/python scripts/benchmark_attacks.py pgd
	$(BIN)/python scripts/benchmark_attacks.py training
	$(BIN)/python scripts/benchmark_tables.py shell
	$(BIN)/python scripts/benchmark_tables.py shell --rows 1000000 --columns 50
	$(if $(TABLES),$(BIN)/python scripts/benchmark_tables.py peers $(TABLES) $(PEERS)/bin/python)

# The peers on tables: CatBoost has no build for Python 3.15, and pytabkit needs an older PyTorch.
$(PEERS)/.ready:
	python3.14 -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --disable-pip-version-check catboost pytabkit 'torch<2.14'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "jreg needs Python 3.15 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# A stamp for the package alone (.base), and one for each of its extras.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -e '.$(filter-out [base],[$*])'
	@touch $@
