# A drafter for Qwen3-4B, on one GPU of 24 GB:  python train.py config/gpu24.py
# docs/gpu.md has its forecast.

target = "Qwen/Qwen3-4B"
device = "cuda"  # so that a broken driver stops the run
target_layer_ids = [1, 9, 17, 25, 33]

conversations = 20_000  # with no data
max_new_tokens = 1536
write_batch_size = 36  # each conversation holds up to 300 MB of keys and values

layers = 5
block_size = 16

max_anchors = 384
gamma = 7.0

row_length = 2048
rows_per_step = 16
chunk_anchors = 64
learning_rate = 6e-4
epochs = 6.0

eval_prompts = 8  # their answers are written together, beside the optimiser
eval_tokens = 512
