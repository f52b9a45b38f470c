# The bundled drafter, pretrained/smollm2-135m:  torchrun --nproc_per_node=2 train.py config/smollm2.py
# It takes hours on two cores. If it stops while writing, run it again; if while training, add --init_from=resume.

target = "HuggingFaceTB/SmolLM2-135M-Instruct"

conversations = 16_000
max_new_tokens = 144
temperature = [0.0, 0.0, 0.0, 0.7, 1.0]
write_batch_size = 256

layers = 1  # a second makes a round dearer, and gained no tau in the trial in docs/recipes.md
sliding_layers = 1  # the conversations are short, and a window makes every length look like them
sliding_window = 32
target_layer_ids = [2, 15, 22, 28]
intermediate_size = 1536
num_key_value_heads = 9  # one for each query head, where the target has 3
block_size = 5
selector_rank = 64  # the codebooks are half of the file, which stays under 25 MB
selector_top_k = 128
codebook_mlp = 256
shortlist = 8192  # about a tenth of a chat's tokens are neither among these nor earlier in its text

row_length = 1024
pack_length = 896
rows_per_step = 2
max_anchors = 512
chunk_anchors = 24
recompute = False  # a small drafter's activations take little memory
keep_gib = 18.0  # a rank's share of the states that writing makes, so that training need not run the target
dpace = True
kl_weight = 1.0
teacher_temperature = 0.5
soft_selector = True
optimizer = "muon"
muon_steps = 3
learning_rate = 2.5e-3
codebook_boost = 5.0
weight_decay = 0.05
warmup = 0.02
max_iters = 1900  # a little over one epoch
eval_interval = 1000
eval_prompts = 16
eval_tokens = 96
export = "last"
