"""A server on loopback that speaks the Chat Completions protocol, after OpenAI's API reference."""

import json
import math
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-Zq81xWv07LmNbc52"


def completion(*steps, **message):
    """Each step maps tokens to probabilities, and its first token is the one written."""

    def entry(token, probability):
        return {"token": token, "logprob": math.log(probability), "bytes": list(token.encode())}

    tops = [[entry(*pair) for pair in step.items()] for step in steps]
    text = "".join(top[0]["token"] for top in tops)
    content = [top[0] | {"top_logprobs": top} for top in tops]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text, "refusal": None} | message,
        "logprobs": {"content": content, "refusal": None} if steps else None,
        "finish_reason": "stop",
    }
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 0, "model": "grader"}
    return 200, head | {"choices": [choice]}


def error(status, message, code=None):
    return status, {"error": {"message": message, "type": "error", "param": None, "code": code}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            status, body = error(404, "Unknown URL.")
        elif (given := self.headers["Authorization"]) != f"Bearer {KEY}":
            status, body = error(401, f"Incorrect API key provided: {given}", "invalid_api_key")
        else:
            text = request["messages"][-1]["content"]
            self.server.asked.append(text)
            status, body = self.server.answer(text)
            for choice in body.get("choices", ()):
                if not request.get("logprobs") or not 0 < request.get("top_logprobs", 0) <= 20:
                    choice["logprobs"] = None
        encoded = json.dumps(body).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(encoded)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(encoded)

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer):
    """`answer` gives a text's status and body. The server lists the texts that it was `asked`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.asked = answer, []
        server.address = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
