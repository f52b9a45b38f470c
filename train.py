"""Train a DFlash drafter, with the target's hidden states made on the fly.

    python train.py config/cpu.py                                           # a laptop
    python train.py config/gpu80.py --target=my/model --data=chats.jsonl    # your model and your data
    torchrun --nproc_per_node=8 train.py config/ddtree.py                   # Qwen3.6-27B on 8 GPUs
    python train.py --init_from=resume                                      # carry on after Ctrl-C or a crash

The defaults are the DFlash paper's. Config files override them, and flags override both. out_dir/drafter always holds
the best drafter so far, ready for sample.py, vLLM and SGLang. The rest of out_dir is private.
"""

import math
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import configurator
from common.messages import say
from configurator import Settings
from data.pack import Corpus
from model import Recipe
from target import Target
from training.folder import open_folder
from training.optimizer import Optimizer
from training.prepare import prepare_data, preview
from training.ranks import Ranks
from training.report import announce, conclude
from training.run import Run
from training.settings import check_settings, unused_settings
from training.setup import check_inputs, drop_kept_states, keep_states, load_target, trial_run
from training.shape import adopt_shape, build_drafter
from training.state import Progress, saved_settings

# the run
target = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub name or a folder
out_dir = "out"  # a new or empty folder for the drafter, the log, the state and the data; all nodes must see it
init_from = "scratch"  # scratch, resume, or a drafter to fine-tune (a folder or a hub name)
overwrite = False  # replace the run and the drafter that are in out_dir
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32 or bfloat16, for both models; the optimiser keeps the drafter's weights in fp32
kernel = True  # on a CPU, write and evaluate through fast/kernel.c; False leaves that to PyTorch
graphs = True  # on CUDA, write and evaluate through CUDA graphs; turn this off to step through a layer
seed = 0  # for the weights, the written data, and the order of rows, anchors and noise
# data
data: str | None = None  # conversations: a file, folder, glob or hf:owner/name; None has the target write some
fields: str | None = None  # which fields of its rows hold the prompt and the answer, such as problem,solution
regenerate = False  # replace the answers in data with the target's own; prompts with none always get them
conversations = 2000  # how many the target writes when there is no data; given along with data, the most to take
max_new_tokens = 512  # the longest answer that the target writes
temperature: float | list[float] = 0.0  # of its answers; with a list, the conversations take each value in rotation
thinking = 0.5  # the share that it writes with thinking on, if its chat template has that switch
write_batch_size = 32  # conversations written at once, on each rank
server: str | None = None  # an OpenAI-compatible URL to write with; the key is read from OPENAI_API_KEY
server_model: str | None = None  # the model's name on that server, if it is not the target's
server_requests = 256  # in flight there, from each rank
prepare_only = False  # stop once the data is written and tokenised
show_mask = False  # print a few documents with their loss mask in colour, and stop
# the drafter; a setting fills the field of DrafterConfig with its name. One from init_from keeps all that is not given
block_size: int | None = 16  # the anchor and its slots
layers = 5  # transformer layers
sliding_layers = 0  # how many of them, from the first, see only a window and are causal in the block
sliding_window = 2048  # in tokens
target_layer_ids: list[int] | None = None  # whose outputs make the context, up to -2; None spreads five evenly
mask_token_id: int | None = None  # a token that the target does not use
intermediate_size: int | None = None  # the width of the MLP; None is the target's
selector_rank = 0  # above 0 makes a DFlash 2 drafter, with convolutions and a selector of this rank
selector_top_k = 16  # tokens a slot that the selector ranks
codebook_mlp = 256  # the selector learns from the target's embedding through MLPs this wide (UBTree); 0 for none
shortlist: int | None = 0  # train and draft on this many first token ids, and those in the text; 0 for all
# the loss
max_anchors = 512  # blocks a row
gamma = 7.0  # slot k weighs exp(-(k - 1) / gamma)
dpace = False  # True weighs slots by D-PACE instead
kl_weight = 0.0  # the share of KL(teacher || drafter); the rest is cross-entropy with the teacher's argmax
teacher_temperature = 1.0  # of its probabilities; below 1 they are nearer to what greedy decoding picks
soft_selector = False  # True has DFlash 2's selector learn the teacher's probabilities, and not its argmax alone
cap_weight = 0.0  # of CAP, the entropy of the slots that are already right
cap_temperature = 0.5  # of the softmax in CAP
noise_kind = "uniform"  # on the context: uniform or gaussian
noise_start = 0.0  # its half-width or deviation at the first step
noise_end = 0.0  # and at the last
# the optimiser
row_length = 3072  # tokens in a packed row; longer conversations are cut
pack_length: int | None = None  # fill rows only this far, for more and smaller steps; it cuts nothing
rows_per_step = 32  # over all ranks together
chunk_anchors = 64  # blocks whose masks and logits exist at once; lower it to save memory
recompute = True  # keep no activations, and run each layer and slice again for the backward pass; False is faster
keep_gib = 0.0  # disk space, on each rank, for the target's hidden states, so that no epoch makes them again
optimizer = "adamw"  # adamw, or muon for the matrices
muon_steps = 5  # of Newton-Schulz in an update
learning_rate = 6e-4  # at its peak; a cosine takes it to 0
codebook_boost = 1.0  # times that, for the selector's tables; with no codebook_mlp, a short run needs 10 to 100
warmup = 0.04  # as a share of the run
weight_decay = 0.0  # on matrices
grad_clip = 1.0  # the largest gradient norm
epochs = 6.0  # the length of the run, unless one of the next two is set
max_iters: int | None = None  # the length in steps
max_minutes: float | None = None  # the length in minutes of steps; with max_iters, whichever ends first
# evaluation
eval_interval: int | None = None  # steps between evaluations, each with a checkpoint; by default a tenth of the run
eval_data: str | None = None  # prompts like those that you will serve; by default held-out ones of the data
eval_prompts = 32  # how many
eval_tokens = 128  # the length of their answers
tree_budget = 16  # nodes, for the held-out tau of the tree
export = "best"  # the step to export: last, or best, which is the latest unless an earlier one is clearly better
wandb_project: str | None = None  # also log there; needs the wandb extra


def main(settings: Settings) -> None:
    """Load the target, get the data ready, and train."""
    check_settings(settings)
    needs_no_weights = settings.server and (settings.prepare_only or settings.show_mask)  # the server has the weights

    with Ranks("cpu" if needs_no_weights else settings.device) as ranks, open_folder(settings, ranks) as resumed:
        if ranks.device.type != "cuda" and not (settings.has_config_file() or resumed or needs_no_weights):
            say("These are the paper's settings, which need GPUs. The recipe for a laptop is config/cpu.py")
        info = check_inputs(settings, resumed)
        target = None if needs_no_weights else load_target(settings, ranks.device, resumed)
        if target and settings.init_from not in ("scratch", "resume"):
            adopt_shape(target, settings)
            settings.refuse_unused(unused_settings(settings))  # some depend on the shape
        if settings.show_mask:
            preview(target or info, settings, ranks)
            return
        if target is None or settings.prepare_only:
            say(prepare_data(target or info, settings, ranks, Path(settings.out_dir), resumed).report)
            return

        pace = None if resumed else trial_run(train, target, settings, ranks)  # fail now, not after hours of writing
        keep_states(target, settings, ranks, resumed)
        corpus = prepare_data(target, settings, ranks, Path(settings.out_dir), resumed)
        say(corpus.report)
        if pace:
            announce(target, corpus, settings, pace)
        run = train(target, corpus, settings, ranks, resumed)
        conclude(run)
        drop_kept_states(target, settings, ranks)


def train(target: Target, corpus: Corpus, settings: Settings, ranks: Ranks, resumed: Progress | None = None) -> Run:
    drafter = build_drafter(target, settings, resumed.config if resumed else None)
    optimizer = Optimizer(drafter, settings, ranks)  # each rank keeps a share of its state
    run = Run(drafter, optimizer, corpus, settings, ranks, resumed)  # where training stands, and what is saved
    ddp = DistributedDataParallel(drafter, gradient_as_bucket_view=True) if ranks.size > 1 else None

    with run.watched():  # evaluates before and after the loop, and saves if a signal stops it
        while run.done < 1 and not run.stop:
            before = run.done  # from 0 at the first step to 1 after the last
            noise = settings.noise_start + (settings.noise_end - settings.noise_start) * before
            recipe = Recipe.of(settings, noise)

            # Accumulate the gradients of this rank's rows. On the last row, DDP averages them over the ranks.
            rows = run.next_rows()
            row_metrics = []
            for number, (row, rng) in enumerate(rows, start=1):
                torch.manual_seed(rng.initial_seed() + 1)  # so that any dropout in the drafter repeats too
                tapped, last_hidden = target.hidden_states(row.input_ids, drafter.config.target_layer_ids, row.lengths)
                with ddp.no_sync() if ddp and number < len(rows) else nullcontext():
                    loss, metrics = (ddp or drafter)(tapped, last_hidden, *row, recipe=recipe, generator=rng)
                    if ddp and number == len(rows):  # DDP waits for every parameter, even one that the row did not use
                        loss = loss + 0 * sum(parameter.sum() for parameter in drafter.parameters())
                    (loss * metrics["weight"]).backward()  # a row counts by the weight of its slots
                row_metrics.append(metrics | {"bad_rows": ~last_hidden.isfinite().all()})
                del tapped, last_hidden  # before the next row's are made
            weight = run.add_up(row_metrics)
            run.sync_clock_and_signals()

            # Make the gradient the mean over all the step's slots, and take the step unless it is not finite.
            for parameter in drafter.parameters():
                if parameter.grad is not None:
                    parameter.grad *= ranks.size / (weight or 1.0)
            finite = bool(torch.nn.utils.clip_grad_norm_(drafter.parameters(), settings.grad_clip).isfinite())
            if finite and weight:
                optimizer.step(settings.learning_rate * schedule((before + run.done) / 2, settings.warmup))
            drafter.zero_grad(set_to_none=False)  # the gradients are views of DDP's buckets

            run.record(applied=finite)
            if run.is_due(before):
                run.checkpoint()  # evaluate, save the state, and export the drafter if it is the best so far
    return run


def schedule(done: float, warmup: float) -> float:
    """The share of the peak learning rate: up a line, then down a cosine."""
    if done < warmup:
        return done / warmup
    return (1 + math.cos(math.pi * (done - warmup) / (1 - warmup + 1e-9))) / 2


if __name__ == "__main__":
    configurator.run(main, globals(), stored=saved_settings, spare="chunk_anchors, write_batch_size or max_anchors")
