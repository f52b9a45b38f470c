# A real size, on a CPU with 18 GB to spare. After make demo:
#     python train.py config/smollm2_1_7b.py --out_dir=out-1.7b
# Writing is over half of the time. For a better drafter, raise conversations and epochs as far as you can wait.

target = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

data = "out-demo/conversations"  # for their prompts; with None it writes its own, which takes longer
regenerate = True
conversations = 176
max_new_tokens = 128
write_batch_size = 44  # a token's keys and values take 0.4 MB

layers = 1
sliding_layers = 1
sliding_window = 8
target_layer_ids = [-8, -2]
intermediate_size = 1024
block_size = 4
selector_rank = 64
selector_top_k = 128
codebook_mlp = 0  # plain tables with a boost; UBTree is untried at this width
shortlist = 4096

row_length = 288
pack_length = 288
rows_per_step = 2
max_anchors = 72
chunk_anchors = 48
recompute = False
keep_gib = 2.0
dpace = True
kl_weight = 1.0
soft_selector = True
optimizer = "adamw"  # at this width, Muon's products would cost a CPU more than the rest of the step
learning_rate = 5e-4
codebook_boost = 100.0
epochs = 4.0

eval_prompts = 6
eval_tokens = 64
