# Each target sets up what it needs in $(VENV). For another Python: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
PINS ?= -c constraints.txt
BIN := $(abspath $(VENV))/bin
QUARTO_ENV ?= $(abspath .quarto-env)
export PATH := $(BIN):$(PATH)
# torch's deprecation notices about fastai would put local paths in the manual.
export PYTHONWARNINGS := ignore::FutureWarning
# The checks start many interpreters, and each would compile fastbatch and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-jobs test-cluster launchers conformance conformance-all test-cuda test-oldest \
	test-newest constraints examples kills lint manual quarto docs bench

# On the CPU, since two processes would need two GPUs.
demo: $(VENV)/.runtime
	CUDA_VISIBLE_DEVICES= $(BIN)/fastbatch finetune --nprocs 2

install: $(VENV)/.dev $(VENV)/.docs

# These start whole jobs or kernels, or kill and rerun them, and spend most of their time starting up.
JOBS := tests/cli/test_cli.py tests/cli/test_predict.py \
	tests/callback/resume/test_kills.py tests/callback/resume/test_streams.py \
	tests/distributed/test_launch.py tests/distributed/test_launchers.py tests/distributed/test_notebook.py \
	tests/integration/test_neighbours.py
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not examples and not conformance" $(addprefix --ignore=,$(JOBS) tests/cluster)

test-jobs: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal $(JOBS)

# Real Slurm, Open MPI, MPICH and torchrun on two nodes, which are namespaces of this machine. It skips without root.
test-cluster: launchers $(VENV)/.dev
	$(BIN)/pytest -q -rs tests/cluster

launchers:
	tests/cluster/install.sh

conformance: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/integration/test_conformance.py -m "not exhaustive"

conformance-all: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/integration/test_conformance.py

test-cuda: $(VENV)/.dev
	$(BIN)/pytest -q -n 4 --dist worksteal -m cuda

examples: $(VENV)/.dev
	$(BIN)/pytest -q tests/integration/test_examples.py

# The lower bounds of settings.ini.
test-oldest:
	$(MAKE) test test-jobs PYTHON=python3.10 VENV=.venv-oldest PINS="fastai==2.8.12 fastcore==2.2.22 fasttransform==0.0.3 torch==2.7.0 torchvision==0.22.0"

# The newest releases that settings.ini admits.
test-newest:
	rm -rf .venv-newest
	$(MAKE) test test-jobs VENV=.venv-newest PINS=

# Pins those releases, if everything passes with them. The pins need Python 3.11, so 3.10 goes by settings.ini alone.
constraints: test-newest
	$(MAKE) lint conformance-all manual docs VENV=.venv-newest PINS=
	(echo "# Versions with which all checks pass. Written by make constraints."; \
	 .venv-newest/bin/python -m pip freeze --exclude-editable | sed 's/$$/; python_version >= "3.11"/') > constraints.txt

kills: $(VENV)/.dev
	FASTBATCH_KILLS=20 $(BIN)/pytest -q tests/callback/resume/test_kills.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs each notebook of the manual in a Jupyter kernel. SAVE=1 stores the output, and PAGES picks some.
PAGES ?= nbs/*.ipynb
manual: $(VENV)/.docs
	CUDA_VISIBLE_DEVICES= $(BIN)/jupyter execute --timeout 600 $(if $(SAVE),--inplace) $(PAGES)
	$(if $(SAVE),$(BIN)/nbdev-clean --fname nbs)

# nbdev would try to install Quarto with sudo.
quarto:
	@if command -v quarto >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
		test -x $(QUARTO_ENV)/bin/quarto || micromamba create -q -y -p $(QUARTO_ENV) -c conda-forge quarto; \
	else echo "make docs needs Quarto. Install it, or install micromamba, which will fetch it." >&2; exit 1; fi

# Builds the site in _docs/ from the stored output.
docs: quarto $(VENV)/.docs
	@if command -v quarto >/dev/null; then $(BIN)/nbdev-docs; \
	else micromamba run -p $(QUARTO_ENV) env PATH="$(BIN):$(QUARTO_ENV)/bin:$$PATH" nbdev-docs; fi

bench: $(VENV)/.dev
	$(BIN)/python -m bench
	$(BIN)/python -m bench.tune

$(VENV)/.runtime: settings.ini pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[jpeg]" $(PINS)
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -m pip install -q -e ".[jpeg,timm,dev]" $(PINS)
	touch $@

$(VENV)/.docs: $(VENV)/.runtime
	$(BIN)/python -m pip install -q -e ".[jpeg,docs]" $(PINS)
	touch $@
