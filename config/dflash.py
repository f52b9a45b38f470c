# The DFlash paper's recipe for Qwen3-8B:  torchrun --nproc_per_node=8 train.py config/dflash.py --data=chats.jsonl
# The paper trains on 800,000 conversations.

target = "Qwen/Qwen3-8B"
device = "cuda"  # so that a broken driver stops the run
target_layer_ids = [1, 9, 17, 25, 33]

regenerate = True  # the drafter learns the target's own answers
conversations = 50_000  # with no data
max_new_tokens = 2048
thinking = 0.0  # as in the paper; for a server that leaves thinking on, give 0.5
write_batch_size = 64

layers = 5
block_size = 16

max_anchors = 512
gamma = 7.0

row_length = 3072
rows_per_step = 32
chunk_anchors = 64
recompute = False  # an 8B target leaves room for the activations
learning_rate = 6e-4
epochs = 6.0

eval_prompts = 64
eval_tokens = 1024  # the first lines of an answer are the easiest to draft
