"""A client for an OpenAI-compatible server (vLLM, SGLang, llama.cpp), with many requests in flight.

A request ends in one of three ways: with a reply that came to its end, with a RowRefusal, which costs only its row,
or with a Refusal, which stops the writing. What may pass, such as a 503 or an aborted reply, is first tried again.
"""

import json
import os
import queue
import socket
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException, InvalidURL
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from common.messages import Refusal, say
from data.jobs import Job, Request, RowRefusal
from data.layouts import Message, to_message
from data.template import ANY_PROMPT, template_options, with_json_arguments
from target.info import TargetInfo
from target.sampling import cutoffs

Body = dict[str, Any]

_TIMEOUT = 3600.0  # seconds for one whole answer, with its wait in the server's queue
_PAUSES = (1, 2, 4, 8, 16, 32, 60, 60)  # seconds before each retry
_QUIET = 200.0  # seconds with no reply, longer than all the pauses, after which we check that the server is there
_ROW_STATUSES = (400, 413, 422)  # say that this request is at fault: too long, or stopped by a filter
_ENDED = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")  # finish_reason
_INTERRUPTED = (None, "", "abort", "aborted", "error", "cancelled")  # a vLLM that is stopped aborts what is in flight


class _Failed(Exception):
    """One attempt has failed, in a way that waiting may cure."""


class _KeepsFailing(Refusal):
    """The last attempt has failed too."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None  # urllib would take the key along to the new address


class Server:
    """Answers requests at `url`, such as http://localhost:8000/v1, each in a thread of its own."""

    def __init__(self, url: str, model: str, target: TargetInfo | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise Refusal(f"server={url} is not a web address: give one such as http://localhost:8000/v1")
        self.url = url.rstrip("/")
        self.model = model
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # http.client's own error would quote the key
            raise Refusal("OPENAI_API_KEY holds a character that no key has: set it again")
        self._target = target
        self._has_answered = False
        self._has_warned = False
        self._refused_extras: set[str] = set()
        proxies = {} if _is_on_this_machine(url) else urllib.request.getproxies()
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(proxies))
        self._replies: queue.SimpleQueue[tuple[Job, Message | Exception]] = queue.SimpleQueue()

    def add(self, job: Job, request: Request, prompt_ids: list[int]) -> None:
        def work() -> None:
            try:
                self._replies.put((job, self.ask(request, prompt_ids)))
            except _KeepsFailing as error:
                self._replies.put((job, RowRefusal(error) if self._answers_others(request) else error))
            except Exception as error:  # step raises it in the main thread
                self._replies.put((job, error))

        threading.Thread(target=work, daemon=True).start()  # a daemon, so that Ctrl-C does not wait for the server

    def step(self) -> list[tuple[Job, Message | RowRefusal]]:
        job, reply = self._next_reply()
        if isinstance(reply, RowRefusal) or not isinstance(reply, Exception):
            return [(job, reply)]
        raise reply

    def ask(self, request: Request, prompt_ids: list[int] | None = None) -> Message:
        """The reply to one request, with retries."""
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            try:
                return self._attempt(request, prompt_ids)
            except _Failed as error:
                fault = error
        raise _KeepsFailing(f"{self.url} does not answer ({fault}): check the server, then run again to carry on")

    def _next_reply(self) -> tuple[Job, Message | Exception]:
        """A llama.cpp server that is stopped can leave its requests open and unanswered for as long as we wait."""
        while True:
            with suppress(queue.Empty):
                return self._replies.get(timeout=_QUIET)
            try:
                self._opener.open(f"{self.url}/models", timeout=10).close()
            except (OSError, HTTPException) as error:  # any status, and a slow reply, show that it is there
                if isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                    raise Refusal(f"{self.url} has stopped: start it, then run again to carry on") from None

    def _answers_others(self, request: Request) -> bool:
        """Whether the server answers the smallest request on this route, so that the fault was the row's."""
        prompt = "?" if isinstance(request.prompt, str) else {"messages": [ANY_PROMPT]}
        try:
            self._attempt(Request(prompt, max_new_tokens=1, temperature=0.0, seed=0), None)
        except Exception:
            return False
        return True

    def _attempt(self, request: Request, prompt_ids: list[int] | None) -> Message:
        """A server that names some of the extras in a refusal is asked again at once, without those."""
        route = "completions" if isinstance(request.prompt, str) else "chat/completions"
        body = self._standard_fields(request)
        extras = self._extra_fields(request, prompt_ids)
        dropped = set(self._refused_extras)
        while True:
            sent = {name: value for name, value in extras.items() if name not in dropped}
            status, reply = self._post(route, body | sent)
            if status not in _ROW_STATUSES:
                break
            if b"enable-auto-tool-choice" in reply and "tool_choice" not in body:
                # vLLM with no tool parser. It still shows the target the tools, where SGLang would leave them out.
                body["tool_choice"] = "none"
            elif named := {name for name in sent if name.encode() in reply}:
                dropped |= named
            else:
                break
        self._check_status(status, reply)
        if not dropped <= self._refused_extras:
            self._refused_extras |= dropped
            say(f"{self.url} refuses the fields {', '.join(sorted(dropped))}: it may sample by defaults of its own")
        return self._read_reply(reply, prompt_ids)

    def _standard_fields(self, request: Request) -> Body:
        _, top_p, _ = self._cutoffs(request)
        body: Body = {
            "model": self.model,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "top_p": top_p,
            "seed": request.seed,
        }
        if request.enough:
            body["stop"] = list(request.enough)
        if isinstance(request.prompt, str):
            return body | {"prompt": request.prompt}
        body["messages"] = [_on_the_wire(message) for message in request.prompt["messages"]]
        body["chat_template_kwargs"] = template_options(request.prompt)
        if request.prompt.get("tools"):
            body["tools"] = request.prompt["tools"]
        return body

    def _extra_fields(self, request: Request, prompt_ids: list[int] | None) -> Body:
        """Those that make a server sample as `Local` does, and send the tokens back. Most skip what they don't know."""
        rules = self._target.generation_config if self._target else None
        penalty = getattr(rules, "repetition_penalty", None) or 1.0
        top_k, _, min_p = self._cutoffs(request)
        extras: Body = {
            "top_k": top_k or -1,
            "min_p": min_p or 0.0,
            "repetition_penalty": penalty,
            "repeat_penalty": penalty,  # llama.cpp's name
            "skip_special_tokens": False,
            "return_token_ids": True,  # vLLM
            "return_tokens": True,  # llama.cpp, which puts them under __verbose
            "verbose": True,
        }
        if self._target:
            extras["stop_token_ids"] = list(self._target.stop_ids)
        if request.enough:
            extras["include_stop_str_in_output"] = True  # vLLM
            extras["no_stop_trim"] = True  # SGLang
        if isinstance(request.prompt, str) and prompt_ids:
            extras["prompt"] = prompt_ids  # in place of the text, which a server would give a second BOS token
        return extras

    def _cutoffs(self, request: Request) -> tuple[int, float, float | None]:
        return cutoffs(self._target, **request.cutoffs) if self._target else (0, 1.0, None)

    def _post(self, route: str, body: Body) -> tuple[int, bytes]:
        """The status and the body of the server's reply."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(f"{self.url}/{route}", json.dumps(body, default=str).encode(), headers)
        try:
            try:
                response = self._opener.open(request, timeout=_TIMEOUT)
            except HTTPError as error:
                response = error
            self._has_answered = True
            with response:
                return response.status, response.read()
        except (OSError, HTTPException) as error:
            fault = self._quote(str(error).encode())
            is_overloaded = isinstance(getattr(error, "reason", None), ConnectionResetError | BrokenPipeError)
            if isinstance(error, URLError | InvalidURL) and not (self._has_answered or is_overloaded):
                raise Refusal(  # a wrong address, which waiting does not cure
                    f"{self.url} does not answer ({fault}): check the server, then run again to carry on"
                ) from None
            raise _Failed(fault) from None

    def _check_status(self, status: int, reply: bytes) -> None:
        if status < 300:
            return
        fault = f"status {status}, {self._quote(reply)}"
        if status in (408, 429) or status >= 500:
            raise _Failed(fault)
        if status in _ROW_STATUSES:
            raise RowRefusal(f"{self.url} refused the request ({fault})")
        fix = "OPENAI_API_KEY" if status in (401, 403) else "server and server_model"
        raise Refusal(f"{self.url} refused the request ({fault}): check {fix}")

    def _read_reply(self, reply: bytes, prompt_ids: list[int] | None) -> Message:
        try:
            completion = json.loads(reply)
            choice = completion["choices"][0]
            message = _read_choice(choice) | _read_tokens(completion, choice)
            prompt_tokens = (completion.get("usage") or {}).get("prompt_tokens")
        except RowRefusal:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refusal(f"{self.url} sent no completion but {self._quote(reply)}: check the server setting") from None
        if prompt_ids and prompt_tokens and prompt_tokens != len(prompt_ids) and not self._has_warned:
            self._has_warned = True
            say(
                f"{self.url} made {prompt_tokens} tokens of a prompt that has {len(prompt_ids)} here: "
                "check that it serves this target, with the target's own chat template"
            )
        return message

    def _quote(self, reply: bytes) -> str:
        """The server's words on one line. Some servers repeat a key that they refuse."""
        text = reply.decode(errors="replace")
        if self._key:
            text = text.replace(self._key, "***")
        return repr(text[:200])


def _is_on_this_machine(url: str) -> bool:
    """By any of its names or addresses: a socket can be bound only to an address of this machine."""
    with suppress(OSError, ValueError):
        for family, kind, _, _, address in socket.getaddrinfo(urlsplit(url).hostname, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def _on_the_wire(message: Message) -> Message:
    """vLLM looks for a thought under the name reasoning, and the others under reasoning_content."""
    if message.get("reasoning_content"):
        message = message | {"reasoning": message["reasoning_content"]}
    return with_json_arguments(message)


def _read_choice(choice: Body) -> Message:
    """The message in a reply, if the target came to its end or to max_tokens."""
    if "message" in choice:
        sent = choice["message"]
        reason = choice.get("finish_reason")
    else:
        sent = {"content": choice["text"]}
        reason = choice.get("finish_reason", "stop")
    if reason in _INTERRUPTED:
        raise _Failed(f"its reply broke off, with finish_reason {reason!r}")
    if reason not in _ENDED:
        raise RowRefusal(f"the server ended the reply itself, with finish_reason {reason!r:.40}")

    message: Message = {"role": "assistant", "content": sent.get("content") or ""}
    if thought := sent.get("reasoning_content") or sent.get("reasoning"):
        message["reasoning_content"] = thought
    if not all(isinstance(text, str) for text in message.values()):
        raise TypeError("content is not text")
    if sent.get("tool_calls"):
        try:
            message = to_message(message | {"tool_calls": sent["tool_calls"]})
        except Refusal as error:
            if reason != "length":  # a call that was cut short is no call, and the text before it stands
                raise RowRefusal(f"the server sent a broken call: {error}") from None
    return message | {"cut_short": True} if reason == "length" else message


def _read_tokens(completion: Body, choice: Body) -> dict[str, list[int]]:
    """The answer's tokens and the prompt's, as far as the server sent them."""
    sent = {
        "answer_ids": choice.get("token_ids") or completion.get("__verbose", {}).get("tokens"),
        "prompt_ids": choice.get("prompt_token_ids") or completion.get("prompt_token_ids"),
    }
    return {name: [int(token) for token in ids] for name, ids in sent.items() if ids}
