# From the repository's root: docker build -f deploy/gpu.Dockerfile -t knowsteer:gpu .
FROM vllm/vllm-openai:v0.32.0

# --no-config keeps the image's own torch, which the project's development pins would replace.
RUN --mount=type=bind,target=/source \
    uv pip install --system --no-config --no-cache "/source[vllm]" \
    && useradd --create-home --uid 10001 knowsteer \
    && install -d -o knowsteer /home/knowsteer/.cache

USER 10001
ENV HOME=/home/knowsteer VLLM_NO_USAGE_STATS=1
WORKDIR /home/knowsteer
EXPOSE 8000
HEALTHCHECK --start-period=15m \
    CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["knowsteer", "serve", "--engine=vllm", "--host=0.0.0.0", "--auth=required"]
