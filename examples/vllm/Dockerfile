# vLLM's own image, with Laneway's wheel and the router. docs/nixl.md has the command.
FROM vllm/vllm-openai:v0.32.0
COPY --from=wheels laneway-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir nixl==1.5.2 /tmp/laneway-*.whl && python3 -m laneway.nixl --install
COPY router.py /opt/
