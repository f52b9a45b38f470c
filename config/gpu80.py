# The DFlash paper's drafter for Qwen3-8B, on one GPU of 80 GB:  python train.py config/gpu80.py
# docs/gpu.md has its forecast.

target = "Qwen/Qwen3-8B"
device = "cuda"  # so that a broken driver stops the run
target_layer_ids = [1, 9, 17, 25, 33]

conversations = 50_000  # with no data
max_new_tokens = 2048
write_batch_size = 128  # each conversation holds up to 450 MB of keys and values

layers = 5
block_size = 16

max_anchors = 512
gamma = 7.0

row_length = 3072
rows_per_step = 32
chunk_anchors = 64
recompute = False  # the activations fit
learning_rate = 6e-4
epochs = 6.0

eval_prompts = 64
eval_tokens = 1024  # the first lines of an answer are the easiest to draft
