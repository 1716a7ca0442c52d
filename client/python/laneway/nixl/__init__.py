"""The backend LANEWAY of NIXL, through which vLLM, SGLang and others move their KV caches.

NIXL_PLUGIN_DIR=$(python -m laneway.nixl)    # in place of NIXL's own backends
python -m laneway.nixl --install             # or beside them
"""
