# One change at a time to config/ddtree.py's predecessor, scaled down:  python -m tools.ablation config/ablation.py

device = "cpu"

conversations = 1000
max_new_tokens = 160
write_batch_size = 128

layers = 2
intermediate_size = 512
block_size = 6
target_layer_ids = [1, 8, 14, 20, 27]
shortlist = 2048

max_anchors = 128
gamma = 4.0
noise_kind = "gaussian"
noise_start = 0.05
noise_end = 0.01

row_length = 512
rows_per_step = 1
chunk_anchors = 48
recompute = False
optimizer = "muon"
learning_rate = 4e-3
max_minutes = 2.5

eval_prompts = 20
eval_tokens = 96

_ddtree = {  # what config/ddtree.py changes
    "sliding layer, window 64": dict(sliding_layers=1, sliding_window=64),
    "gamma 10": dict(gamma=10.0),
    "uniform noise": dict(noise_kind="uniform"),
    "KL blend 0.15": dict(kl_weight=0.15),
    "CAP 0.1": dict(cap_weight=0.1),
    "twice the anchors": dict(max_anchors=256),
    "block 9": dict(block_size=9),
}
variants = {
    "predecessor": {},
    **_ddtree,
    "all seven": {name: value for change in _ddtree.values() for name, value in change.items()},
    "no deepest layer": dict(target_layer_ids=target_layer_ids[:-1]),
    "KL alone": dict(kl_weight=1.0),
    "D-PACE": dict(dpace=True),
    "AdamW for Muon": dict(optimizer="adamw", learning_rate=2e-3),
    "DFlash 2": dict(selector_rank=32, selector_top_k=64),
    "no shortlist": dict(shortlist=0),
}
