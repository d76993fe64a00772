# Teaches a small model a shop's way of replying, from 100 model-written chats. It needs no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: configs/quickstart.jsonl
eval_fraction: 0.1
learning_rate: 1e-3
num_train_epochs: 4
output_dir: out/quickstart
