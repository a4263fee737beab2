"""A stand-in for vLLM's server over a tiny model, with faults to order. As a script it takes vLLM's flags."""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

_LOADING = threading.Lock()  # from_pretrained patches its class for a while, which two threads would leave patched


def load(path):
    with _LOADING:
        return transformers.AutoModelForCausalLM.from_pretrained(path).eval()


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, model, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.base, self.url = model, f"http://127.0.0.1:{self.server_port}"
        self.words, self.lock = transformers.AutoTokenizer.from_pretrained(model), threading.Lock()
        self.seen, self.key, self.raw, self.deaf, self.asleep = [], None, False, False, False
        self.paused, self.stuck = False, 0
        self.fault = lambda route, body: None  # may return a status, or "drop"
        self.restart()

    def restart(self):
        self.models = {"base": load(self.base)}

    def answer(self, route, body):
        if route == "/v1/models":
            return {"data": [{"id": name, "parent": None if name == "base" else "base"} for name in self.models]}
        if route == "/get_world_size":
            return {"world_size": 1}
        if route == "/v1/completions" and self.paused:
            return 503
        if route == "/reset_prefix_cache":
            self.stuck -= 1
            return {"success": self.stuck < 0}
        if route in ("/collective_rpc", "/update_weights") and (self.asleep or not self.paused):
            return 400  # vLLM would crash, or mix two versions in an answer
        if route == "/v1/completions":
            return {"choices": [self.complete(**body)]} if body["model"] in self.models else 404
        if route == "/collective_rpc" and not self.deaf:
            self.models["base"] = load(body["kwargs"]["weights_path"])
        if route == "/v1/load_lora_adapter":
            self.models[body["lora_name"]] = load(self.base if self.deaf else body["lora_path"])
        if route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        self.asleep = {"/sleep": True, "/wake_up": False}.get(route, self.asleep)
        self.paused = {"/pause": True, "/resume": False, "/wake_up": False}.get(route, self.paused)
        return {}

    @torch.no_grad()
    def complete(self, model, prompt, max_tokens, temperature, seed, stop=(), stop_token_ids=(), **more):
        assert not self.asleep and more["top_k"] == -1 and more["top_p"] == 1
        rng, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(tokens) < max_tokens and not {*tokens} & {*stop_token_ids}:
            logits = self.models[model](torch.tensor([prompt + tokens])).logits[0]
            scaled = (logits[-1] / (temperature or 1e-4)).log_softmax(-1)
            tokens.append(int(torch.multinomial(scaled.exp(), 1, generator=rng)))
            logprobs.append(float((logits[-1].log_softmax(-1) if self.raw else scaled)[tokens[-1]]))
            if any(text in self.words.decode(tokens) for text in stop):
                break
        told = [{t: {"logprob": float(row[t])}} for t, row in zip(prompt[1:], logits.log_softmax(-1), strict=False)]
        return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, "prompt_logprobs": [None, *told]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route, key = self.server, self.path.partition("?")[0], self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        server.seen.append((route, body))
        fault = 401 if server.key and key != f"Bearer {server.key}" else server.fault(route, body)
        if fault != "drop":
            with server.lock:
                reply = fault or server.answer(route, body)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"error": f"refused {key}"} if isinstance(reply, int) else reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--logprobs-mode", choices=["processed_logprobs"], required=True)
    parser.add_argument("--api-key")
    args = parser.parse_args()
    torch.set_num_threads(1)
    server = StandIn(args.model, args.port)
    server.key = args.api_key
    server.serve_forever()
