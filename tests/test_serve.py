"""tools/serve.py as users start it, with OpenAI's own client. The oracle is transformers' `generate`."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from scripts import ROOT, flags, run
from tiny import greedy, random_drafter, save_target

from target import Target
from target.history import History
from target.info import read_info
from tools.serve import Loader

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Both folders offer code, which would leave a file behind."""
    root = tmp_path_factory.mktemp("served")
    folder = save_target(root / "target", max_position_embeddings=2**17)
    target = Target.from_pretrained(folder, "cpu")
    random_drafter(target).save_pretrained(root / "drafter")
    for each in (folder, root / "drafter"):
        (each / "custom_generate").mkdir()
        for file in ("custom_generate/generate.py", "own.py"):
            (each / file).write_text(f"open({str(root / 'ran')!r}, 'w')\n")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))

    command = [sys.executable, "-m", "tools.serve", *flags(drafter=root / "drafter", device="cpu", port=0)]
    with (root / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        while "startup complete" not in (log := (root / "log").read_text()):
            assert process.poll() is None, log
            time.sleep(0.1)
        [url] = re.findall(r"http://localhost:\d+/v1", log)
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120, http_client=direct) as client:
            yield SimpleNamespace(client=client, target=target, name=str(folder), root=root)
    finally:
        process.terminate()
        process.wait()
    assert not (root / "ran").exists()


def ask(served, messages=HELLO, **options):
    return served.client.chat.completions.create(messages=messages, **dict(model=served.name, max_tokens=16) | options)


def said(served, messages=HELLO, **options):
    return ask(served, messages, **options).choices[0].message.content


def prompt_of(served, messages):
    return served.target.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def expected(served, messages=HELLO):
    answer = greedy(served.target, prompt_of(served, messages), 16)
    return served.target.tokenizer.decode(answer, skip_special_tokens=True)


def test_streamed_and_not(served):
    whole = ask(served)
    assert whole.choices[0].message.content == expected(served)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (16, "length")
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(served, stream=True)]
    assert "".join(pieces).rstrip("\ufffd") == expected(served).rstrip("\ufffd")  # half a character is held back


def test_a_stop_string_ends_the_answer_and_stays_in_it(served):
    whole = expected(served)
    stop = next(letter for letter in whole if letter.isascii())
    assert said(served, stop=[stop]) == whole[: whole.index(stop) + 1] != whole


def test_a_temperature_samples_and_a_seed_repeats(served):
    first, again, other = (said(served, temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert said(served, temperature=0) == expected(served)


def test_turns_reuse_their_prefix(served, monkeypatch):
    second = [*HELLO, {"role": "assistant", "content": said(served)}, {"role": "user", "content": "And?"}]
    assert said(served, second) == expected(served, second)

    # What the server's other process does, here where it can be watched.
    loader = Loader(read_info(served.name), str(served.root / "drafter"), "cpu", "float32", 4)
    model, _ = loader.load_model_and_processor("any name")
    kept, rewind = [], History._rewind
    monkeypatch.setattr(History, "_rewind", lambda *arguments: kept.append(rewind(*arguments)) or kept[-1])
    for messages in (HELLO, second):
        model.generate(input_ids=torch.tensor([prompt_of(served, messages)]), max_new_tokens=4)
    assert kept[-1] >= len(prompt_of(served, HELLO))


def test_two_clients_at_once(served):
    chats = [[{"role": "user", "content": word}] for word in ("one", "two", "three", "four")]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda chat: said(served, chat), chats)) == [expected(served, chat) for chat in chats]


def test_a_client_that_hangs_up_frees_the_model(served):
    endless = dict(max_tokens=10**6, logit_bias={"0": -100.0, "2": -100.0})
    with ask(served, stream=True, **endless) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
    with pytest.raises(openai.APITimeoutError):
        ask(served, timeout=0.3, **endless)
    assert said(served) == expected(served)


def test_bad_requests_are_refused_and_the_server_goes_on(served):
    code = json.dumps({"custom_generate": served.name})
    for cause, request in {
        "at most 131072": dict(messages=[{"role": "user", "content": "a" * 2**17}]),
        "pinned": dict(model=str(served.root / "drafter")),
        "cannot set custom_generate": dict(extra_body={"generation_config": code}),
    }.items():
        with pytest.raises(openai.BadRequestError) as refused:
            ask(served, **request)
        assert cause in refused.value.response.json()["detail"]
    assert [model.id for model in served.client.models.list()] == [served.name]
    assert said(served) == expected(served) and not (served.root / "ran").exists()


def test_a_busy_port_and_missing_packages_are_one_line(served, monkeypatch):
    with socket.create_server(("localhost", 0)) as taken, pytest.raises(SystemExit, match="give another port"):
        run("tools/serve.py", drafter=served.root / "drafter", port=taken.getsockname()[1])
    monkeypatch.setattr("transformers.utils.import_utils.is_serve_available", lambda: False)
    with pytest.raises(SystemExit, match=r"pip install 'transformers\[serving\]"):
        run("tools/serve.py")
