"""An OpenAI-compatible server: transformers' own, whose `generate` decodes with DDTree.

python -m tools.serve                                      # the drafter in out/, or else the bundled one
python -m tools.serve --target=Qwen/Qwen3-8B --drafter=z-lab/Qwen3-8B-DFlash-b16 --port=8001

It needs the serve extra: pip install 'transformers[serving]>=5.27'
"""

import copy
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers.utils.import_utils import is_serve_available

import configurator
from checkpoint.drafter import load_models
from checkpoint.locate import default_drafter, target_of
from common.devices import pick_device, pick_dtype
from common.messages import Refusal, as_a_command, refusing, say
from configurator import Settings
from ddtree import check_budget
from extensions.drop_in import TreeGenerate
from target.info import TargetInfo

# the models
drafter: str | None = None  # a folder or a hub name; by default the one in out_dir
target: str | None = None  # by default the one that the drafter was trained for
out_dir = "out"  # where train.py left its drafter
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
# the server
host = "localhost"  # it checks no API key, so anyone who can reach another address can use the model
port = 8000  # 0 takes a free one
# the answers
thinking = False  # let a reasoning model think first, unless a request's chat_template_kwargs say otherwise
tree_budget: int | str = "auto"  # nodes a round; auto sizes each tree for this machine

# A request's `generation_config` can hold any argument of `generate`, and some of those download or run code.
FROM_THE_SERVER = {"input_ids", "attention_mask", "tokenizer", "streamer", "stopping_criteria"}
FROM_A_REQUEST = {
    *("max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "sequence_bias"),
}


class ServedGenerate(TreeGenerate):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        unknown = options.keys() - FROM_THE_SERVER - FROM_A_REQUEST
        if unknown:
            raise Refusal(f"a request cannot set {min(unknown)}: use {', '.join(sorted(FROM_A_REQUEST))}")
        if options.get("temperature"):  # transformers' server would stay greedy, if the checkpoint is
            options["do_sample"] = True
        return super().__call__(*arguments, **options)


@dataclass
class Loader:
    """In place of the server's ModelLoader. It knows one model, whatever the name, and runs no code from its folder."""

    info: TargetInfo
    folder: str  # the drafter's
    device: str
    dtype: str
    budget: int | str

    def load_config(self, name: str) -> tuple[Any, Any]:
        """The model's config, and the defaults of a request."""
        defaults = copy.copy(self.info.generation_config)
        defaults.eos_token_id = self.info.stop_ids or None
        if not defaults.do_sample:
            defaults.temperature = None
        return self.info.whole_config, defaults

    def load_processor(self, name: str) -> Any:
        """With a tokenizer alone the server takes only text, and so fetches no image that a request names."""
        return self.info.tokenizer

    def load_model_and_processor(self, name: str, on_progress: Any = None) -> tuple[Any, Any]:
        """This runs in the process that the server starts for the model, which then decodes in another thread.

        Each thread that has used PyTorch keeps a team of OpenMP threads, and two teams slow each other down.
        So the loading gets a thread that ends.
        """
        with as_a_command(spare="dtype"), ThreadPoolExecutor(1) as thread:
            return thread.submit(self.load).result()

    def load(self) -> tuple[Any, Any]:
        target, [drafter] = load_models([self.folder], self.info.name, self.device, self.dtype)
        model = target._model  # `target.model` would widen the matrices that the kernel reads in 16 bits
        model.generate = ServedGenerate(model, self.folder, self.budget, drafter)
        warm_up = torch.arange(8, device=model.device)[None]
        model.generate(input_ids=warm_up, attention_mask=torch.ones_like(warm_up), max_new_tokens=4)
        return model, target.tokenizer


def main(settings: Settings) -> None:
    check_budget(tree_budget)
    pick_dtype(dtype, pick_device(device))  # refuses a bad one here, and not in the model's process
    if not 0 <= port < 2**16:
        raise Refusal(f"port is {port}: give 0 to 65535")
    if settings.drafter:
        settings.refuse_unused({"out_dir": "drafter is given"})
    if not is_serve_available() or Version(transformers.__version__) < Version("5.27"):
        raise Refusal("the server's packages are missing or too old: pip install 'transformers[serving]>=5.27'")
    from transformers.cli.serve import ReasoningMode, Serve

    folder = drafter or default_drafter(out_dir)
    info = target_of(folder, target)
    if info.tokenizer is None:
        raise Refusal(f"{info.name} has no tokenizer to read prompts with: add its files to that folder")
    name = target or info.name
    with refusing("give another port or host"):
        listener = socket.create_server((host, port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a streamed token leaves at once

    class Server(Serve):
        def run(self, *_: Any, **__: Any) -> None:
            self.loader: Any = Loader(info, folder, device, dtype, tree_budget)
            super().run(listener)

    say(f"Loading {name}, to serve it at http://{host}:{listener.getsockname()[1]}/v1")
    try:
        Server(force_model=name, reasoning=ReasoningMode.ON if thinking else ReasoningMode.OFF)
    except RuntimeError as error:  # the model's process has ended, and has said why
        raise Refusal(str(error)) from error


if __name__ == "__main__":
    configurator.run(main, globals())
