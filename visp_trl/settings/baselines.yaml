# The eleven baselines of the paper's Table 2. Those that are fine-tuned get ViSP's own schedule.
gpt2: {kind: causal, model: openai-community/gpt2}
opt-125m: {kind: causal, model: facebook/opt-125m}
gpt-neo-125m: {kind: causal, model: EleutherAI/gpt-neo-125m}
t5-base: {kind: seq2seq, model: google-t5/t5-base}

llava-1.5-7b: {kind: vision_chat, model: llava-hf/llava-1.5-7b-hf}
# It always reasons first, and needs room for that.
deepseek-r1-qwen3-8b: {kind: chat, model: deepseek-ai/DeepSeek-R1-0528-Qwen3-8B, max_new_tokens: 2048}
qwen3-8b: {kind: chat, model: Qwen/Qwen3-8B}
hunyuan-7b: {kind: completion, model: tencent/Hunyuan-7B-Pretrain}

vit-gpt2: {kind: captioner, model: nlpconnect/vit-gpt2-image-captioning}
mini-image-captioning: {kind: captioner, model: cnmoro/mini-image-captioning}
git-base: {kind: captioner, model: microsoft/git-base}

# Stand-ins that suit a CPU.
t5-small: {kind: seq2seq, model: google-t5/t5-small, learning_rate: 1.0e-3}
smolvlm-256m: {kind: vision_chat, model: HuggingFaceTB/SmolVLM-256M-Instruct}
