# Fit a published drafter to your own fine-tune of its target:
#   torchrun --nproc_per_node=8 train.py config/finetune.py --target=my/model --data=chats.jsonl
# The evaluation at step 0 is the score to beat. Until it is beaten, out/drafter is the drafter that you began with.

target = "Qwen/Qwen3.6-27B"
init_from = "z-lab/Qwen3.6-27B-DFlash"

block_size = 16
learning_rate = 1e-4
epochs = 2.0

row_length = 4096
rows_per_step = 8  # one for each GPU; from 32,000 rows of data up, use 32
chunk_anchors = 64  # what fits beside the target; tools/dry_run.py checks other values
eval_interval = 50
