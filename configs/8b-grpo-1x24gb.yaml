# GRPO on Llama 3.1 8B with one 24 GB card: arithmetic word problems, rewarded for the right last number.
#   loratune plan configs/8b-grpo-1x24gb.yaml --gpus 1xRTX4090 --ram 32GB
#   loratune train configs/8b-grpo-1x24gb.yaml dataset=problems.jsonl
model: meta-llama/Llama-3.1-8B-Instruct
# dataset: problems.jsonl              # rows with question and answer, as GSM8K has
rewards: [last_number]                 # or your own, as rewards.py:is_correct
num_generations: 8                     # replies to each prompt
max_new_tokens: 1024
max_length: 256                        # of a prompt
quantization: nf4
batch_size: 8                          # prompts
eval_fraction: 0.02
max_eval_examples: 64
output_dir: out/grpo
