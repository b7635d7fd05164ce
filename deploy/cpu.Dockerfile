# From the repository's root: docker build -f deploy/cpu.Dockerfile -t knowsteer:cpu .
FROM python:3.12-slim

# PyPI's torch would bring several gigabytes of CUDA.
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir /source \
    && useradd --create-home --uid 10001 knowsteer \
    && install -d -o knowsteer /home/knowsteer/.cache

USER 10001
ENV HOME=/home/knowsteer
WORKDIR /home/knowsteer
EXPOSE 8000
HEALTHCHECK --start-period=15m \
    CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["knowsteer", "serve", "--engine=transformers", "--host=0.0.0.0", "--auth=required"]
