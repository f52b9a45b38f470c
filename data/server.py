"""A client for an OpenAI-compatible server (vLLM, SGLang, llama.cpp), with many requests in flight."""

import contextlib
import json
import os
import queue
import threading
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException, InvalidURL
from typing import Any
from urllib.error import HTTPError, URLError

from common.messages import Refusal
from data.jobs import Job, Request
from data.layouts import Message
from data.render import template_options

_TIMEOUT = 3600.0  # seconds for one whole answer, with its wait in the server's queue
_PAUSES = (1, 2, 4, 8, 16, 32, 60, 60)  # seconds before each retry


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None  # urllib would take the key along to the new address


class Server:
    """Answers requests at `url`, such as http://localhost:8000/v1, each in a thread of its own."""

    def __init__(self, url: str, model: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise Refusal(f"server={url} is not a web address: give one such as http://localhost:8000/v1")
        self.url, self.model = url.rstrip("/"), model
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # http.client's own error would quote the key
            raise Refusal("OPENAI_API_KEY holds a character that no key has: set it again")
        self._has_answered = False
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._replies: queue.SimpleQueue[tuple[Job, Message | Exception]] = queue.SimpleQueue()

    def add(self, job: Job, request: Request, prompt_ids: list[int]) -> None:
        def work() -> None:
            try:
                self._replies.put((job, self.ask(request)))
            except Exception as error:  # step raises it in the main thread
                self._replies.put((job, error))

        threading.Thread(target=work, daemon=True).start()  # a daemon, so that Ctrl-C does not wait for the server

    def step(self) -> list[tuple[Job, Message]]:
        job, reply = self._replies.get()
        if isinstance(reply, Exception):
            raise reply
        return [(job, reply)]

    def ask(self, request: Request) -> Message:
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
        }
        if isinstance(request.prompt, str):
            reply = self._post("completions", body | {"prompt": request.prompt})
        else:
            body["messages"] = [_convert_arguments(message, json.dumps) for message in request.prompt["messages"]]
            body["chat_template_kwargs"] = template_options(request.prompt)
            if request.prompt.get("tools"):
                body["tools"] = request.prompt["tools"]
            reply = self._post("chat/completions", body)
        try:
            return _read_choice(json.loads(reply)["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refusal(f"{self.url} sent no completion but {self._quote(reply)}: check the server setting") from None

    def _post(self, path: str, body: dict[str, Any]) -> bytes:
        url = f"{self.url}/{path}"
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = urllib.request.Request(url, json.dumps(body, default=str).encode(), headers)
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            try:
                with self._opener.open(request, timeout=_TIMEOUT) as response:
                    self._has_answered = True
                    return response.read()
            except HTTPError as error:
                with error:
                    fault = f"status {error.code}, {self._quote(error.read())}"
                if error.code not in (408, 429) and error.code < 500:
                    fix = "OPENAI_API_KEY" if error.code in (401, 403) else "server, server_model and row_length"
                    raise Refusal(f"{url} refused the request ({fault}): check {fix}") from None
            except (OSError, HTTPException) as error:
                fault = self._quote(str(error).encode())
                swamped = isinstance(getattr(error, "reason", None), ConnectionResetError | BrokenPipeError)
                if isinstance(error, URLError | InvalidURL) and not (self._has_answered or swamped):
                    break  # a wrong address, which waiting does not cure
        raise Refusal(f"{url} does not answer ({fault}): check the server, then run again to carry on")

    def _quote(self, reply: bytes) -> str:
        """The server's words on one line. Some servers repeat a key that they refuse."""
        text = reply.decode(errors="replace")
        return repr((text.replace(self._key, "***") if self._key else text)[:200])


def _read_choice(choice: dict[str, Any]) -> Message:
    sent = choice["message"] if "message" in choice else {"content": choice["text"]}
    message: Message = {"role": "assistant", "content": sent.get("content") or ""}
    if reasoning := sent.get("reasoning_content") or sent.get("reasoning"):
        message["reasoning_content"] = reasoning
    if not all(isinstance(text, str) for text in message.values()):
        raise TypeError("content is not text")
    if choice.get("finish_reason") == "length":
        message["cut_short"] = True
    with contextlib.suppress(json.JSONDecodeError):  # a call cut short at max_tokens is no call
        if sent.get("tool_calls"):
            return _convert_arguments(message | {"tool_calls": sent["tool_calls"]}, json.loads)
    return message


def _convert_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """A tool call's arguments are a JSON string on the wire, and an object for chat templates."""
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
