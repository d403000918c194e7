# The image of a job on GKE. `blankverse submit --on gke` puts the wheels and requirements.txt beside a copy of it.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim
# Debian packages, which only GPUDirect RDMA needs.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends $PACKAGES && rm -rf /var/lib/apt/lists/*; \
    fi
# A separate layer, so that a code change does not reinstall JAX.
COPY requirements.txt /job/
RUN pip install --no-cache-dir --requirement /job/requirements.txt
COPY *.whl /job/
RUN pip install --no-cache-dir --requirement /job/requirements.txt /job/*.whl
# Where GKE mounts NVIDIA's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /job
