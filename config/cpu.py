# A laptop, in five to ten minutes:  python train.py config/cpu.py
# docs/recipes.md has the reasons for these choices. For a better drafter, raise conversations and max_minutes.

target = "HuggingFaceTB/SmolLM2-135M-Instruct"

conversations = 416
max_new_tokens = 128
write_batch_size = 128

layers = 1  # in minutes, twice the steps beat a second layer
sliding_layers = 1
sliding_window = 8  # attention need not learn where to look, and what lies further back is lookup's
target_layer_ids = [-10, -3]
intermediate_size = 512
block_size = 4  # a small drafter is rarely right further ahead; lookup is, and needs no block
selector_rank = 64  # DFlash 2
selector_top_k = 128
codebook_mlp = 256  # UBTree
shortlist = 4096  # the whole head would cost several times the drafter

row_length = 768
pack_length = 768
rows_per_step = 1
max_anchors = 144
chunk_anchors = 48
recompute = False  # a small drafter's activations take little memory
keep_gib = 2.0
dpace = True
kl_weight = 1.0
soft_selector = True
optimizer = "muon"
muon_steps = 3
learning_rate = 2e-3
max_minutes = 2.75

eval_interval = 250  # an evaluation costs as much as fifteen steps
eval_prompts = 16
eval_tokens = 64
