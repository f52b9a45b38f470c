# config/dflash.py with thinking, and with what wins in small trials:
#   torchrun --nproc_per_node=8 train.py config/dflash2.py
# Those wins are from a 135M target on a CPU: see docs/recipes.md.

target = "Qwen/Qwen3-8B"
device = "cuda"  # so that a broken driver stops the run

regenerate = True
conversations = 50_000
max_new_tokens = 2048
write_batch_size = 64

layers = 5
block_size = 16
selector_rank = 256  # DFlash 2, at its published sizes
selector_top_k = 16
codebook_mlp = 256  # UBTree

max_anchors = 512
dpace = True
kl_weight = 1.0
soft_selector = True

row_length = 3072
rows_per_step = 32
chunk_anchors = 64
recompute = False  # an 8B target leaves room for the activations
optimizer = "muon"
learning_rate = 6e-4
epochs = 6.0

eval_prompts = 64
eval_tokens = 1024  # the first lines of an answer are the easiest to draft
