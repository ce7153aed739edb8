# Any glibc image with Python 3.11 or later and a shell: the NVIDIA runtime injects glibc libraries.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# For a build without a network, put the wheels in deployments/container/wheels and set this to 1.
ARG PIP_NO_INDEX=0
COPY deployments/container /src/container
COPY setup.cfg pyproject.toml README.md LICENSE /src/
COPY nvdp /src/nvdp
RUN python3 -m venv /opt/nvdp \
 && /opt/nvdp/bin/pip install --no-cache-dir --no-compile --only-binary :all: \
      --find-links /src/container/wheels --constraint /src/container/constraints.txt "/src[cluster]" \
 && /opt/nvdp/bin/pip uninstall --yes pip setuptools \
 && /opt/nvdp/bin/python -m compileall -q --invalidation-mode unchecked-hash /opt/nvdp/lib

FROM ${BASE}
COPY --from=build /opt/nvdp /opt/nvdp
COPY deployments/container/config-manager /opt/nvdp/bin/
ENV PATH=/opt/nvdp/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Slim bases ship the standard library without bytecode, and the root is read-only at run time.
# Importing every module writes that bytecode, and shows that nothing is missing.
RUN nvdp serve --help >/dev/null \
 && python -c "import importlib, pkgutil, nvdp; [importlib.import_module(m.name) for m in \
      pkgutil.walk_packages(nvdp.__path__, 'nvdp.') if not m.name.endswith('__main__')]"
ENTRYPOINT ["nvdp"]
