# Each target does its own set-up. test-cluster, bench and soak need root on Debian.
PYTHON ?= python3
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' nvdp/__init__.py)
REPOSITORY ?= localhost/nvdp
IMAGE ?= $(REPOSITORY):$(VERSION)
BUILDER ?= $(firstword $(foreach tool,docker podman buildah,$(shell $(tool) info >/dev/null 2>&1 && echo $(tool))) docker)
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
# Tests start Python hundreds of times, and without bytecode each start would compile nvdp again.
unexport PYTHONDONTWRITEBYTECODE
# Many tests wait for a process or a socket, so a core has room for two.
WORKERS ?= $(shell echo $$((2 * $$(nproc))))

.PHONY: demo lint lint-workflows test coverage cluster-setup test-cluster bench soak fuzz image dist version static stubs reference

demo: .venv/.installed
	.venv/bin/nvdp demo

lint: .venv/.developing
	.venv/bin/tox run -e lint,type

lint-workflows: .tools/actionlint/bin/actionlint
	PATH=$(CURDIR)/.tools/actionlint/bin:$$PATH actionlint .github/workflows/*.yaml

test: .venv/.developing
	WORKERS=$(WORKERS) .venv/bin/tox run -- $(ARGS)

coverage: ARGS += --cov=nvdp --cov-report=term:skip-covered
coverage: test

cluster-setup: .venv/.developing .tools/.installed
	.venv/bin/python -m tests.e2e.image

test-cluster: cluster-setup
	tests/real_nvml/run .tools/nvml -q
	.venv/bin/python -m tests.e2e $(ARGS)

bench: cluster-setup
	scripts/cluster python -m tools.bench $(if $(PEER),--peer $(abspath $(PEER))) $(ARGS)

soak: cluster-setup
	NODES=3 scripts/cluster python -m tools.soak $(ARGS)

fuzz: .venv/.developing
	.venv/bin/pip install -q atheris
	.venv/bin/python -m tools.fuzz -max_total_time=$(or $(FUZZ_SECONDS),180)

image:
	$(BUILDER) build $(if $(BASE),--build-arg BASE=$(BASE)) $(if $(PLATFORMS),--platform $(PLATFORMS)) \
	  $(BUILD_FLAGS) --file deployments/container/Dockerfile --tag $(IMAGE) .

dist: .venv/.installed .tools/bin/helm
	.venv/bin/pip install -q build
	scripts/make-dist $(REPOSITORY)

version:
	@echo $(VERSION)

static: .tools/bin/helm
	scripts/render-static >deployments/static/nvdp.yaml

stubs: .venv/.developing
	scripts/generate-stubs

reference: .venv/.developing
	.venv/bin/python -m tools.reference

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg | .venv/bin/python
	.venv/bin/pip install -q -e .
	touch $@

.venv/.developing: setup.cfg | .venv/bin/python
	.venv/bin/pip install -q -e '.[cluster,test,lint]'
	touch .venv/.installed $@

.tools/bin/helm:
	scripts/install-conda-packages .tools kubernetes-helm

.tools/actionlint/bin/actionlint:
	scripts/install-conda-packages .tools/actionlint actionlint shellcheck

.tools/.installed: scripts/install-cluster-tools
	scripts/install-cluster-tools .tools
	touch $@
