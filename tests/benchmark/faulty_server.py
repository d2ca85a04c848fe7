"""Stands in for `vllm serve`. The model's name says which fault begins with request number FIRST_FAULT."""

import itertools
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIRST_FAULT = 12

model, numbers, leaked, stuck = sys.argv[1], itertools.count(1), [], []


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, text, missing=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text) + missing))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        models = json.dumps({"data": [{"id": model, "max_model_len": 64}]})
        metrics = f"# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running {len(stuck)}\n"
        self.reply(200, {"/health": "", "/metrics": metrics, "/v1/models": models}[self.path])

    def do_POST(self):
        request, number = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), next(numbers)
        fault = model if number == FIRST_FAULT or (number > FIRST_FAULT and model in ("leak", "drift")) else None
        if fault == "status":
            return self.reply(500, "{}")
        if fault == "hang":
            time.sleep(600)
        if fault == "stuck":
            stuck.append(number)
        if fault == "leak" or (model == "cache" and number < 4):
            leaked.append(b"x" * 2**23)
        logprobs = {"token_logprobs": [{"nan": None, "drift": -2.0}.get(fault, -1.0)]}
        choices = [{"text": "a", "logprobs": logprobs, "finish_reason": None} for _ in range(request["max_tokens"])]
        choices[-1]["finish_reason"] = "abort" if fault == "abort" else "length"
        events = [{"choices": [choice]} for choice in choices[fault == "short" :]]
        if fault == "event":
            events = [{"error": {"message": "the engine is dead"}}]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return self.reply(200, text, missing=9) if fault == "broken" else self.reply(200, text + "data: [DONE]\n\n")


if model == "crash":
    sys.exit("no such model")
ThreadingHTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
