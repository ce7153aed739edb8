# Each target does its own set-up. test-cluster, bench and soak need root on Debian.
PYTHON ?= python3
IMAGE ?= localhost/nvdp:$(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' nvdp/__init__.py)
BUILDER ?= $(firstword $(foreach tool,docker podman buildah,$(shell $(tool) info >/dev/null 2>&1 && echo $(tool))) docker)
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-cluster bench soak fuzz image static stubs reference

demo: .venv/.installed
	.venv/bin/nvdp demo

test: .venv/.developing
	.venv/bin/tox

test-cluster: .venv/.developing .tools/.installed
	.venv/bin/python -m tests.e2e.image
	scripts/one-node-cluster pytest -q tests/e2e $(ARGS)

bench: .venv/.developing .tools/.installed
	scripts/one-node-cluster python -m tools.bench $(if $(PEER),--peer $(abspath $(PEER))) $(ARGS)

soak: .venv/.developing .tools/.installed
	scripts/one-node-cluster python -m tools.soak $(ARGS)

fuzz: .venv/.developing
	.venv/bin/pip install -q atheris
	.venv/bin/python -m tools.fuzz -max_total_time=$(or $(FUZZ_SECONDS),180)

image:
	$(BUILDER) build $(if $(BASE),--build-arg BASE=$(BASE)) $(if $(PLATFORMS),--platform $(PLATFORMS)) \
	  $(BUILD_FLAGS) --file deployments/container/Dockerfile --tag $(IMAGE) .

static: .tools/.installed
	scripts/render-static >deployments/static/nvdp.yaml

stubs: .venv/.developing
	scripts/generate-stubs

reference: .venv/.installed
	.venv/bin/python -m tools.reference >docs/commands.md

.venv/.installed: setup.cfg
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e .
	touch $@

.venv/.developing: .venv/.installed
	.venv/bin/pip install -q -e '.[cluster,test]' tox
	touch $@

.tools/.installed: scripts/install-cluster-tools
	scripts/install-cluster-tools .tools
	touch $@
