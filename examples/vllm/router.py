"""The least that sends OpenAI requests through a prefill server and then a decode server: router.py PORT PREFILL DECODE

In production, use a router that balances by load, such as llm-d's or Dynamo's.
"""

import argparse
import json
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Router(BaseHTTPRequestHandler):
    prefill: str
    decode: str

    def forward(self, server: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        return HTTP.open(urllib.request.Request(server + self.path, json.dumps(body).encode(), headers))

    def complete(self, body: dict[str, Any]) -> Any:
        # Prefill computes the prompt, keeps its KV cache, and says where that is. Decode then reads it.
        unused = ("max_completion_tokens", "min_tokens", "stream_options")
        once = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        with self.forward(self.prefill, {key: it for key, it in body.items() if key not in unused} | once) as first:
            where = json.load(first)["kv_transfer_params"]
        return self.forward(self.decode, body | {"kv_transfer_params": where})

    def do_POST(self) -> None:
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            return self.send_error(404)
        try:
            answer = self.complete(dict(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        except urllib.error.HTTPError as refusal:
            answer = refusal
        except (TypeError, ValueError):
            return self.send_error(400, "the body is no JSON object")
        except OSError as error:
            return self.send_error(502, explain=str(error))
        with answer:
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            for line in answer:
                self.wfile.write(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("prefill", help="its URL")
    parser.add_argument("decode", help="its URL")
    args = parser.parse_args()
    Router.prefill = args.prefill
    Router.decode = args.decode
    ThreadingHTTPServer(("", args.port), Router).serve_forever()
