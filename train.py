"""Train a DFlash drafter, with the target's hidden states made on the fly.

    python train.py config/cpu.py                                           # a laptop
    python train.py config/gpu80.py --target=my/model --data=chats.jsonl    # your model and your data
    torchrun --nproc_per_node=8 train.py config/ddtree.py                   # Qwen3.6-27B on 8 GPUs
    python train.py --init_from=resume                                      # carry on after Ctrl-C or a crash

The defaults are the DFlash paper's. Config files override them, and flags override both. out_dir/drafter always holds
a drafter that is ready for sample.py, vLLM and SGLang: see `export`. The rest of out_dir is private. A drafter's score
is tau, the mean number of tokens that a pass of the target gains with it.
"""

import math
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

import configurator
from common.devices import release_memory
from common.messages import Refusal, say
from configurator import Settings
from data.pack import Corpus, Row
from model import Drafter, Recipe
from target import Target
from training.divergence import is_sound, not_finite
from training.evaluate import Evaluator, given_prompts, held_out_prompts
from training.export import check_exported, export_step, keeps_up, record_of
from training.folder import clear_run, open_folder
from training.log import Log
from training.optimizer import Optimizer
from training.prepare import prepare_data, preview
from training.ranks import Ranks, caught_signals
from training.report import Trained, announce, conclude
from training.settings import check_settings, unused_settings
from training.setup import check_inputs, drop_kept_states, keep_states, load_target, trial_run
from training.shape import adopt_shape, build_drafter
from training.state import Progress, load_state, save_progress, save_state, saved_settings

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
is_causal: bool | None = None  # in the block, for all layers, as llama.cpp needs; None goes by sliding_layers
target_layer_ids: list[int] | None = None  # whose outputs make the context, never the last; None spreads five evenly
mask_token_id: int | None = None  # a token that the target does not use
intermediate_size: int | None = None  # the width of the MLP; None is the target's
num_key_value_heads: int | None = None  # it must divide the query heads; None is up to a third of them
selector_rank = 0  # above 0 makes a DFlash 2 drafter, whose selector ranks a slot's tokens given the one before
selector_top_k = 16  # tokens a slot that the selector ranks
codebook_mlp = 256  # the selector's tables learn from the target's embedding through MLPs this wide; 0 for none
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
log_interval = 5  # steps between the lines of losses in log.jsonl
eval_interval: int | None = None  # steps between evaluations, each with a checkpoint; by default a tenth of the run
eval_data: str | None = None  # prompts like those that you will serve; by default held-out ones of the data
eval_prompts = 32  # how many
eval_tokens = 128  # the length of their answers
tree_budget = 16  # nodes, for the held-out tau of the tree
export = "best"  # the step to export: last, or best, which is the latest unless an earlier one is clearly better
wandb_project: str | None = None  # also log there; needs the wandb extra

EVALUATIONS = 10  # in a run, unless eval_interval is given
MAX_SKIPPED = 3  # steps in a row whose gradient is not finite, which end the run
IDLE_ROW = Row(torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, 2, dtype=torch.bool), torch.tensor([2]))  # no loss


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
        trained = train(target, corpus, settings, ranks, resumed)
        conclude(trained, corpus, settings, ranks)  # says how good the drafter is, and what would make it better
        drop_kept_states(target, settings, ranks)


def train(
    target: Target,
    corpus: Corpus,
    settings: Settings,
    ranks: Ranks,
    resumed: Progress | None = None,
    trial: bool = False,
) -> Trained:
    """Every rank runs this, with the whole drafter. A `trial` is a quiet run on filler, to find faults early."""
    out = Path(settings.out_dir)
    drafter = build_drafter(target, settings, resumed.config if resumed else None, quiet=trial)
    optimizer = Optimizer(drafter, settings, ranks)  # each rank keeps a share of its state
    if resumed:
        load_state(out, drafter, optimizer, resumed)

    # The target answers some held-out prompts once. An evaluation measures the drafter's loss and tau on the answers.
    if settings.eval_data:
        prompts = given_prompts(target, settings)
    else:
        prompts = held_out_prompts(corpus, settings.eval_prompts)
    evaluator = Evaluator(drafter, prompts, ranks, settings.eval_tokens)
    release_memory()
    ddp = DistributedDataParallel(drafter, gradient_as_bucket_view=True) if ranks.size > 1 else None

    # `progress` is where the run stands: its step, epoch and row, its log, and the step that it has exported.
    progress = resumed or Progress(settings.stored(), config={}, data=corpus.checksum)
    drafter.config.trained_on = record_of(target, corpus, settings)  # which goes with an export
    if resumed:
        check_exported(drafter, evaluator, progress, settings, ranks)
    elif ranks.rank == 0:
        clear_run(out)  # the one that `overwrite` replaces
    progress.config = drafter.config.to_json()
    progress.settings = settings.stored() | {"init_from": progress.settings["init_from"]}
    rows = corpus.rows(settings.seed, progress.epoch, settings.pack_length)  # this epoch's, shuffled and packed
    done = share_done(progress, len(rows), settings)

    def evaluate_and_save() -> None:
        """Log the held-out scores, export the drafter for serving if it qualifies, and save the state for resuming."""
        held_out_loss = evaluator.loss(drafter)
        sound = is_sound(drafter, held_out_loss, progress)  # neither its loss nor its weights have blown up
        scores = evaluator(drafter, settings.tree_budget)
        rounds = scores.pop("rounds")  # for each prompt, the tokens that each pass of the target gains
        log.evaluation(scores | {"held_out_loss": held_out_loss})
        if not sound:  # a drafter that has diverged replaces nothing
            return
        is_random = progress.step == 0 and settings.init_from == "scratch"
        if not is_random:
            is_good = keeps_up(rounds, progress)  # with the highest tau so far, within the noise
            if is_good or settings.export == "last":
                export_step(out, drafter, progress, ranks, scores["tau_tree"])
        save_state(out, drafter, optimizer, progress, ranks)

    with caught_signals() as signals, Log(out, progress, done, settings.wandb_project, quiet=trial) as log:
        if not resumed:
            evaluate_and_save()  # the score to beat
        stop_signal = 0
        step_seconds = 0.0
        clock = time.perf_counter()

        while done < 1 and not stop_signal:
            # 1. Deal the step's rows to the ranks. A row's seed, for its anchors and noise, comes from its place in
            # the run. So a run repeats on any number of ranks, and after resuming.
            my_rows = []
            for index in range(settings.rows_per_step):
                if index % ranks.size == ranks.rank:
                    place = np.random.SeedSequence([settings.seed % 2**64, progress.epoch, progress.row])
                    my_rows.append((rows[progress.row], int(place.generate_state(1)[0])))
                progress.row += 1
                if progress.row == len(rows):
                    progress.epoch += 1
                    progress.row = 0
                    rows = corpus.rows(settings.seed, progress.epoch, settings.pack_length)
            progress.step += 1

            # 2. Run them forward and backward, and sum their metrics over the ranks.
            noise = settings.noise_start + (settings.noise_end - settings.noise_start) * done
            my_sums = accumulate_gradients(target, drafter, ddp, my_rows, make_recipe(settings, noise))
            sums = ranks.sum(my_sums)

            # 3. All ranks take rank 0's clock and any rank's signal, so that they keep one schedule and stop together.
            now = time.perf_counter()
            step_seconds = ranks.gather(now - clock)[0]
            clock = now
            progress.seconds += step_seconds
            stop_signal = max(ranks.gather(max(signals, default=0)))
            done_before = done
            done = share_done(progress, len(rows), settings)

            # 4. DDP has averaged the gradients over the ranks. Make that a mean over all the step's slots, and update.
            weight = float(sums["weight"])
            for parameter in drafter.parameters():
                if parameter.grad is not None:
                    parameter.grad *= ranks.size / (weight or 1.0)
            is_finite = bool(torch.nn.utils.clip_grad_norm_(drafter.parameters(), settings.grad_clip).isfinite())
            if is_finite and weight:
                optimizer.step(settings.learning_rate * schedule((done_before + done) / 2, settings.warmup))
            drafter.zero_grad(set_to_none=False)  # the gradients are views of DDP's buckets
            progress.skipped = 0 if is_finite else progress.skipped + 1

            # 5. Log, evaluate and save.
            log.step(sums, done)
            if progress.skipped >= MAX_SKIPPED or (trial and not is_finite):
                raise not_finite("the trial step" if trial else f"step {progress.step}", sums["bad_rows"])
            if settings.eval_interval:
                is_due = progress.step % settings.eval_interval == 0
            else:
                is_due = int(EVALUATIONS * done) > int(EVALUATIONS * done_before)
            if is_due or done == 1:
                paused = time.perf_counter()
                evaluate_and_save()
                clock += time.perf_counter() - paused  # the clock counts steps alone
            elif progress.step % settings.log_interval == 0:
                log.losses()

        lacks_last = settings.export == "last" and progress.exported_step != progress.step
        needs_export = lacks_last or not progress.best_tau  # export_step sets that, once it is given a tau

        # A signal has stopped the run. Save without measuring tau, as there may be little time.
        if done < 1:
            if is_sound(drafter, evaluator.loss(drafter), progress):
                if needs_export:
                    export_step(out, drafter, progress, ranks)
                save_state(out, drafter, optimizer, progress, ranks)
                log.say(f"Saved at step {progress.step}. To carry on, add --init_from=resume")
            raise SystemExit(128 + stop_signal)

        # A run that had no step left to take may still lack its last evaluation, or its drafter.
        if progress.log[-1]["step"] != progress.step:
            evaluate_and_save()
        elif needs_export and is_sound(drafter, evaluator.loss(drafter), progress):
            export_step(out, drafter, progress, ranks, evaluator(drafter, settings.tree_budget)["tau_tree"])
            save_progress(out, progress, ranks)
        if not progress.best_tau:
            raise Refusal("the drafter diverged before it was ever saved: resume with a lower learning_rate")
    return Trained(drafter, evaluator, progress, step_seconds)


def accumulate_gradients(
    target: Target, drafter: Drafter, ddp: DistributedDataParallel | None, rows: list[tuple[Row, int]], recipe: Recipe
) -> dict[str, Any]:
    """Add up the gradients and the metrics of this rank's rows, which come with their seeds.

    A row's loss and metrics are means over its slots, so each is multiplied by the total weight of those slots.
    """
    sums: dict[str, Any] = defaultdict(int)
    sums["tokens"] = sum(row.input_ids.numel() for row, _ in rows)
    rows = rows or [(IDLE_ROW, 0)]  # DDP needs a row on every rank
    for number, (row, row_seed) in enumerate(rows, start=1):
        rng = torch.Generator().manual_seed(row_seed)
        torch.manual_seed(row_seed + 1)  # so that any dropout in the drafter repeats too

        # The frozen target gives the drafter's context [1, T, K*H], and the last states [1, T, H] for the teacher.
        tapped, last_hidden = target.hidden_states(row.input_ids, drafter.config.target_layer_ids, row.lengths)

        is_last = number == len(rows)  # in the last row's backward pass, DDP averages the gradients over the ranks
        with ddp.no_sync() if ddp and not is_last else nullcontext():
            loss, metrics = (ddp or drafter)(
                tapped, last_hidden, row.input_ids, row.loss_mask, row.lengths, recipe=recipe, generator=rng
            )
            if ddp and is_last:  # DDP waits for every parameter, even one that the row did not use
                loss = loss + 0 * sum(parameter.sum() for parameter in drafter.parameters())
            weight = metrics.pop("weight")
            (loss * weight).backward()

        sums["weight"] += weight
        for name, mean in metrics.items():
            sums[name] += mean * weight
        sums["bad_rows"] += ~last_hidden.isfinite().all()
        del tapped, last_hidden  # before the next row's are made
    return sums


def make_recipe(settings: Settings, noise: float) -> Recipe:
    """The settings that turn a row into a loss, with this step's noise."""
    return Recipe(
        max_anchors=settings.max_anchors,
        gamma=settings.gamma,
        dpace=settings.dpace,
        kl_weight=settings.kl_weight,
        teacher_temperature=settings.teacher_temperature,
        cap_weight=settings.cap_weight,
        cap_temperature=settings.cap_temperature,
        noise_kind=settings.noise_kind,
        noise=noise,
        chunk_anchors=settings.chunk_anchors,
        recompute=settings.recompute,
    )


def share_done(progress: Progress, rows_in_epoch: int, settings: Settings) -> float:
    """How much of the run lies behind: 0 before the first step, and 1 after the last."""
    shares = []
    if settings.max_iters is not None:
        shares.append(progress.step / settings.max_iters if settings.max_iters else 1.0)
    if settings.max_minutes is not None:
        shares.append(progress.seconds / (60 * settings.max_minutes))
    if not shares:
        shares.append((progress.epoch + progress.row / rows_in_epoch) / settings.epochs)
    return min(1.0, max(shares))


def schedule(done: float, warmup: float) -> float:
    """The share of the peak learning rate: up a line, then down a cosine."""
    if done < warmup:
        return done / warmup
    return (1 + math.cos(math.pi * (done - warmup) / (1 - warmup + 1e-9))) / 2


if __name__ == "__main__":
    configurator.run(main, globals(), stored=saved_settings, spare="chunk_anchors, write_batch_size or max_anchors")
