# The newest Python for which TensorFlow has a build.
PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
KERAS_oldest := 3.12.0
KERAS_newest := 3.16.*
HOST_PACKAGES := iproute2 munge openssh-client openssh-server openssl slurm-wlm
QUICK_TESTS := tests/client/test_attach.py tests/client/test_blocked_ops.py tests/client/test_client.py \
  tests/client/test_operators.py tests/faults/test_network_faults.py tests/network tests/scenario/test_scenarios.py tests/test_plugin.py
PRINT_LOWEST := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  print(*project["dependencies"], *project["optional-dependencies"]["test"], sep="\n")

.PHONY: demo test test-docs test-slow test-keras test-browser test-lowest test-install test-hosts host-packages \
  chromium lint reference pictures bench

demo: $(VENV)/installed
	$(BIN)/tfcluster run configs/tour.yaml

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-docs: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 -m docs tests/docs

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 -m slow

test-keras: $(VENV)/installed-dev $(VENV)/keras-oldest $(VENV)/keras-newest
	PYTHONPATH=$(abspath $(VENV))/keras-newest $(BIN)/pytest -q -n 2 --dist loadfile -m keras tests/keras
	PYTHONPATH=$(abspath $(VENV))/keras-oldest $(BIN)/pytest -q -n 2 --dist loadfile -m keras tests/keras

$(VENV)/keras-%: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ 'keras==$(KERAS_$*)'

test-browser: $(VENV)/installed-dev chromium
	$(BIN)/pytest -q -m browser tests/report

chromium:
	command -v chromium || { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes chromium; }

test-install:
	tools/try_install.sh $(PYTHON)

test-lowest: $(VENV)/lowest/installed
	$(VENV)/lowest/bin/pytest -q -n 2 --dist loadfile $(QUICK_TESTS)

$(VENV)/lowest/installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c '$(PRINT_LOWEST)' | sed 's/>=/==/' > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable '.[test]'
	touch $@

# As root. The tests run in network and mount namespaces of their own.
test-hosts: $(VENV)/installed-dev $(VENV)/kubernetes host-packages
	PATH="$(abspath $(BIN)):$(abspath $(VENV))/kubernetes/bin:$$PATH" unshare --net --mount $(BIN)/pytest -q tests/machines

host-packages:
	dpkg --status $(HOST_PACKAGES) >/dev/null 2>&1 || \
	  { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes $(HOST_PACKAGES); }

$(VENV)/kubernetes: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge kubernetes-server etcd

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python tools/reference.py

pictures: $(VENV)/installed-dev chromium
	$(BIN)/python tools/pictures.py docs/pictures

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q cluster
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(BIN)/python -m compileall -q cluster
	touch $@
