FROM python:3.11-slim

# Triton and the CPU's kernels are compiled when they first run. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# torch's wheels bring CUDA's libraries, so a GPU needs only the host's driver.
COPY . /src
RUN pip install --no-cache-dir "/src[ray]" && rm -rf /src

RUN useradd --create-home --uid 1000 plait && install -d -o plait /home/plait/.cache
USER 1000
WORKDIR /home/plait
ENV HOME=/home/plait

EXPOSE 30000
ENTRYPOINT ["plait", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
