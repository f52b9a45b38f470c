"""The client against a small local server that plays back a script of faults."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny import save_target

import data.server
from common.messages import Refusal
from data.jobs import Request
from data.pack import Corpus, tokenize
from data.read import read_conversations
from data.server import Server
from data.write import write_conversations
from target import Target
from target.info import read_info

KEY = "sk-not-a-real-key"
HELLO = Request({"messages": [{"role": "user", "content": "Hello"}]}, 8, 0.0, 0)


def completion(finish_reason="stop", **message):
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, self.headers["Authorization"], body))
        status, text = self.server.script.pop(0) if self.server.script else self.server.answer(body)
        if status == "stall":
            self.rfile.read()  # returns once the client hangs up
        elif status == "cut":
            self.send_response(503)
            self.send_header("Content-Length", "100")
            self.end_headers()
        elif status != "drop":
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(text.encode())

    def do_GET(self):
        self.server.received.append((self.path, self.headers["Authorization"], None))

    def log_message(self, *_):
        pass


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(data.server, "_PAUSES", (0, 0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(512)
        server.script, server.received, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_passing_faults_are_retried(local, monkeypatch):
    monkeypatch.setattr(data.server, "_TIMEOUT", 1.0)
    local.script = [(429, ""), (503, ""), ("stall", ""), ("drop", ""), completion(content="Hi", reasoning="Hm")]
    assert Server(local.url, "tiny").ask(HELLO) == {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}
    assert [sent[:2] for sent in local.received] == [("/v1/chat/completions", f"Bearer {KEY}")] * 5


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ([(401, f"Incorrect key\n{KEY}")], "check OPENAI_API_KEY"),
        ([(404, "no such model")], "no such model"),
        ([(302, "")], "status 302"),
        ([(500, "")] * 5, "does not answer"),
        ([(200, "<html>\n</html>")], "no completion"),
        ([(200, '{"choices": []}')], "no completion"),
        ([completion(content=[1])], "no completion"),
    ],
)
def test_lasting_faults_are_one_line_without_the_key(local, script, complaint):
    local.script = list(script)
    with pytest.raises(ValueError, match=complaint) as error:
        Server(local.url, "tiny").ask(HELLO)
    assert KEY not in str(error.value) and "\n" not in str(error.value)
    assert len(local.received) == len(script)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.1"])
def test_a_server_on_this_machine_is_never_reached_through_a_proxy(local, monkeypatch, host):
    """The one mock is both: a proxy is sent the whole URL, and a server its path."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", local.url.removesuffix("/v1"))
    local.answer, url = lambda _: completion(content="Hi"), local.url.replace("127.0.0.1", host)
    Server(url, "tiny").ask(HELLO)
    monkeypatch.setattr(data.server, "_is_on_this_machine", lambda _: False)
    Server(url, "tiny").ask(HELLO)
    assert [path for path, _, _ in local.received] == ["/v1/chat/completions", f"{url}/chat/completions"]


def test_bad_settings_are_refused(local, monkeypatch):
    with pytest.raises(ValueError, match="not a web address"):
        Server(local.url.removeprefix("http://"), "tiny")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(ValueError, match="OPENAI_API_KEY") as error:
        Server(local.url, "tiny")
    assert KEY not in str(error.value)


@pytest.fixture
def write(local, tmp_path):
    info = read_info(save_target(tmp_path / "target"))

    def write(rows, target=info, **changes):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = dict(count=0, regenerate=True, max_new_tokens=8, max_length=256, temperature=0.0, thinking=0.0)
        settings |= dict(data=str(tmp_path / "data.jsonl"), batch_size=3, seed=0, server=local.url)
        write_conversations(target, tmp_path / "written", **settings | changes)
        return [row["messages"] for row in read_conversations(str(tmp_path / "written"))]

    return write


def test_requests_are_concurrent_and_a_failed_run_carries_on(local, write):
    rows = [{"prompt": letter} for letter in "abcdef"]
    local.script = [completion(content="early")] * 3 + [(404, "")]
    with pytest.raises(ValueError, match="status 404"):
        write(rows, server_requests=1)

    together = threading.Barrier(3, timeout=10)

    def echo(body):
        together.wait()
        return completion(content=body["messages"][-1]["content"].upper())

    local.answer = echo
    answers = sorted((prompt["content"], answer["content"]) for prompt, answer in write(rows))
    assert answers == [("a", "early"), ("b", "early"), ("c", "early"), ("d", "D"), ("e", "E"), ("f", "F")]


def test_tool_results_only_follow_the_call_that_made_them(local, write):
    def call(city):
        return [{"id": city, "type": "function", "function": {"name": "sky", "arguments": json.dumps({"city": city})}}]

    messages = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": call("Oslo")},
        {"role": "tool", "content": "rain", "tool_call_id": "Oslo"},
        {"role": "assistant", "content": "old"},
        {"role": "user", "content": "Rome?"},
        {"role": "assistant", "content": "old"},
        {"role": "user", "content": "Thanks"},
    ]
    local.script = [completion(content="new"), completion(content=None, tool_calls=call("Rome"))]
    [written] = write([{"messages": messages}])
    assert [message["content"] for message in written] == ["Oslo?", "", "rain", "new", "Rome?", ""]
    assert written[-1]["tool_calls"][0]["function"]["arguments"] == {"city": "Rome"}
    assert local.received[0][2]["messages"] == messages[:3]


def test_hundreds_of_requests_are_in_flight(local, write):
    together = threading.Barrier(200, timeout=60)
    local.answer = lambda _: completion(content=str(together.wait()))
    assert len({answer["content"] for _, answer in write([{"prompt": str(n)} for n in range(200)])}) == 200


def test_the_real_target_accepts_what_a_server_wrote_for_its_info(local, write, tmp_path):
    rows = [{"prompt": "a", "chat_template_kwargs": {"effort": "low"}}, {"prompt": "b"}]
    local.script = [completion("length", content="A"), completion(content="B")]
    written = write(rows, server_model="served", server_requests=1)
    assert local.received[0][2]["chat_template_kwargs"] == dict(enable_thinking=False, thinking=False, effort="low")
    assert [row.get("cut_short") for row in read_conversations(tmp_path / "written")] == [[1], None]

    target = Target.from_pretrained(tmp_path / "target", "cpu")
    assert write(rows, target, server=None) == write(rows, target, server_model="served") == written
    with pytest.raises(Refusal, match="server_model=served"):
        write(rows, server_model="another")
    with pytest.raises(Refusal, match="another target"):
        write(rows, Target.from_pretrained(save_target(tmp_path / "other", initializer_range=0.1), "cpu"), server=None)


def test_a_refused_first_request_leaves_nothing(local, write, tmp_path):
    local.script = [(404, "no such model")]
    with pytest.raises(Refusal):
        write([{"prompt": "a"}])
    assert not (tmp_path / "written").exists()


def test_a_capable_target_plays_the_user_too(local, write, tmp_path):
    def answer(body):
        words = f" {random.Random(body['seed']).random()} words"
        if "prompt" in body:
            assert info.tokenizer.decode(body["prompt"]).rpartition("<|im_start|>")[2].startswith("user\n")
            return 200, json.dumps({"choices": [{"text": f"{words}?<|im_end|>\nand it runs on"}]})
        return completion(content=f"{words}." * (body["max_tokens"] // 32))

    info, local.answer = read_info(tmp_path / "target"), answer
    info.config.num_hidden_layers, info.config.hidden_size = 24, 2048
    written = write([], info, data=None, count=100, max_new_tokens=64, max_length=1024, server_requests=8)
    turns = [message["content"] for messages in written for message in messages if message["role"] == "user"]
    assert len(set(turns)) == len(turns) and all(turn.endswith("words?") for turn in turns)
    assert 10 < sum(not turn.isascii() for turn in turns) < 40
    roles = [" ".join(message["role"][0] for message in messages) for messages in written]
    assert {"u a", "s u a", "u a u a"} < set(roles) and all(each.endswith("u a") for each in roles)
    lengths = [len(info.tokenizer.apply_chat_template(messages[:-1])["input_ids"]) for messages in written]
    assert 600 < max(lengths) < 1024


@pytest.mark.parametrize("fault", [("cut", ""), *(completion(why, content="Par") for why in ("abort", "error", None))])
def test_a_reply_that_breaks_off_is_asked_for_again(local, fault):
    local.script = [fault, completion(content="Paris")]
    assert Server(local.url, "tiny").ask(HELLO)["content"] == "Paris"


def test_a_server_that_aborts_everything_stops_the_writing_and_loses_no_row(local, write):
    rows = [{"prompt": str(number)} for number in range(12)]
    local.script = [completion(content="whole")] * 3
    local.answer = lambda _: completion("abort", content="ha")
    with pytest.raises(Refusal, match="does not answer.*abort"):
        write(rows, server_requests=2)
    local.answer = lambda _: completion(content="whole")
    assert [answer["content"] for _, answer in write(rows)] == ["whole"] * 12


@pytest.mark.parametrize("refusal", [(400, "too long"), (500, "no parse"), completion("content_filter", content="Ho")])
def test_a_refused_row_is_skipped_and_named_and_not_asked_for_again(local, write, tmp_path, capsys, refusal):
    rows = [{"prompt": str(number)} for number in range(12)]
    local.answer = lambda body: refusal if body["messages"][0]["content"] == "5" else completion(content="Yes")
    assert sorted(int(prompt["content"]) for prompt, _ in write(rows)) == [*range(5), *range(6, 12)]
    assert "data.jsonl:6: " in capsys.readouterr().err
    local.received.clear()
    assert len(write(rows)) == 11 and not local.received

    (tmp_path / "written/.refused0").unlink()
    local.answer = lambda _: completion(content="Yes")
    assert len(write(rows)) == 12


def test_a_server_that_refuses_most_rows_is_at_fault_itself(local, write):
    rows = [{"prompt": str(number)} for number in range(12)]
    local.answer = lambda _: (400, "no")
    with pytest.raises(Refusal, match="over a tenth.*data.jsonl:1: .*status 400"):
        write(rows, server_requests=1)
    local.answer = lambda _: completion(content="Yes")
    assert len(write(rows)) == 12


def test_a_server_is_sent_the_local_writers_tokens_and_sampling(local, tmp_path):
    info = read_info(save_target(tmp_path))
    info.generation_config.repetition_penalty = 1.05
    local.answer = lambda _: (200, json.dumps({"choices": [{"text": "Why?", "finish_reason": "stop"}]}))
    Server(local.url, "tiny", info).ask(Request("Text", 8, 0.8, 3, enough=("?",)), [1, 7, 8])
    info.generation_config.top_k, info.generation_config.top_p = 20, 0.9
    Server(local.url, "tiny", info).ask(Request("Text", 8, 0.8, 3, is_learnt=True))
    assert local.received[1][2].items() >= dict(top_k=20, top_p=0.9).items()
    expected = dict(prompt=[1, 7, 8], stop=["?"], top_k=40, top_p=1.0, min_p=0.0, repetition_penalty=1.05, seed=3)
    assert local.received[0][2].items() >= (expected | dict(skip_special_tokens=False, stop_token_ids=[2, 0])).items()


def test_what_a_server_names_in_a_refusal_is_put_right(local):
    def answer(body):
        """As vLLM with no tool parser, and as transformers serve."""
        if "tool_choice" not in body:
            return 400, '"auto" tool choice requires --enable-auto-tool-choice'
        return (422, "Unexpected fields: top_k, verbose") if "top_k" in body else completion(content="Hi")

    local.answer, server = answer, Server(local.url, "tiny")
    request = Request(HELLO.prompt | {"tools": [{"type": "function", "function": {"name": "sky"}}]}, 8, 0.0, 0)
    assert [server.ask(request)["content"] for _ in range(2)] == ["Hi", "Hi"]
    assert ["top_k" in body for _, _, body in local.received] == [True, True, False, False, False]
    assert local.received[-1][2]["tool_choice"] == "none" and local.received[-1][2]["tools"]


@pytest.mark.parametrize("server", ["vllm", "llama.cpp", "another model"])
def test_a_servers_tokens_are_learnt_if_they_are_the_targets(local, write, tmp_path, server):
    info = read_info(tmp_path / "target")
    stray_byte = info.tokenizer.encode("é")[:1]
    tokens = info.tokenizer.encode("Yes") + stray_byte + [0]

    def answer(body):
        assert all(message.keys() == {"role", "content"} for message in body["messages"])
        choice = {"message": {"content": "No" if server == "another model" else "Yes\ufffd"}, "finish_reason": "stop"}
        if server == "llama.cpp":
            return 200, json.dumps({"choices": [choice], "__verbose": {"tokens": tokens}})
        return 200, json.dumps({"choices": [choice | {"token_ids": tokens}]})

    local.answer = answer
    write([{"turns": [letter, "And?"]} for letter in "ab"])
    tokenize(str(tmp_path / "written"), info.tokenizer, info.stop_ids, tmp_path / "tokens", 256)
    [row] = Corpus(tmp_path / "tokens").held_out(1)
    expected = info.tokenizer.encode("No<|im_end|>" * 2) if server == "another model" else tokens
    assert row.input_ids[row.loss_mask].tolist() == expected


def test_a_server_that_stops_and_leaves_its_requests_open_is_noticed(local, monkeypatch):
    monkeypatch.setattr(data.server, "_QUIET", 0.05)
    arrived, ended = threading.Event(), threading.Event()
    local.answer = lambda _: (arrived.set(), ended.wait(30), completion(content="Late"))[-1]
    server = Server(local.url, "tiny")
    server.add("job", HELLO, [1])
    assert arrived.wait(30)
    local.shutdown()
    local.socket.close()
    with pytest.raises(Refusal, match="has stopped"):
        server.step()
    ended.set()
