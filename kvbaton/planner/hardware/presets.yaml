# Each model's name on the hub, and the sizes from its config.json that the planner reads.
llama-2-70b:
  {name: meta-llama/Llama-2-70b-chat-hf, model_type: llama, num_hidden_layers: 80, hidden_size: 8192,
   num_attention_heads: 64, num_key_value_heads: 8, intermediate_size: 28672, vocab_size: 32000,
   max_position_embeddings: 4096}
llama-3.1-8b:
  {name: meta-llama/Llama-3.1-8B-Instruct, model_type: llama, num_hidden_layers: 32, hidden_size: 4096,
   num_attention_heads: 32, num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 128256,
   max_position_embeddings: 131072}
llama-3.1-70b: &llama-3_1-70b
  {name: meta-llama/Llama-3.1-70B-Instruct, model_type: llama, num_hidden_layers: 80, hidden_size: 8192,
   num_attention_heads: 64, num_key_value_heads: 8, intermediate_size: 28672, vocab_size: 128256,
   max_position_embeddings: 131072}
llama-3.3-70b:
  {<<: *llama-3_1-70b, name: meta-llama/Llama-3.3-70B-Instruct}
llama-3.1-405b:
  {name: meta-llama/Llama-3.1-405B-Instruct, model_type: llama, num_hidden_layers: 126, hidden_size: 16384,
   num_attention_heads: 128, num_key_value_heads: 8, intermediate_size: 53248, vocab_size: 128256,
   max_position_embeddings: 131072}
qwen2.5-7b:
  {name: Qwen/Qwen2.5-7B-Instruct, model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584,
   num_attention_heads: 28, num_key_value_heads: 4, intermediate_size: 18944, vocab_size: 152064,
   max_position_embeddings: 32768}
qwen3-32b:
  {name: Qwen/Qwen3-32B, model_type: qwen3, num_hidden_layers: 64, hidden_size: 5120, num_attention_heads: 64,
   num_key_value_heads: 8, intermediate_size: 25600, vocab_size: 151936, max_position_embeddings: 40960,
   head_dim: 128}
qwen3-30b-a3b: &qwen3-30b-a3b
  {name: Qwen/Qwen3-30B-A3B, model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32,
   num_key_value_heads: 4, vocab_size: 151936, max_position_embeddings: 40960, head_dim: 128, num_experts: 128,
   num_experts_per_tok: 8, moe_intermediate_size: 768}
qwen3-235b-a22b:
  {<<: *qwen3-30b-a3b, name: Qwen/Qwen3-235B-A22B, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64,
   moe_intermediate_size: 1536}
qwen3.5-27b: &qwen3_5-27b
  {name: Qwen/Qwen3.5-27B, model_type: qwen3_5_text, num_hidden_layers: 64, hidden_size: 5120,
   num_attention_heads: 24, num_key_value_heads: 4, intermediate_size: 17408, vocab_size: 248320,
   max_position_embeddings: 262144, linear_num_value_heads: 48, head_dim: 256, linear_num_key_heads: 16,
   linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, mamba_ssm_dtype: float32}
qwen3.5-397b-a17b:
  {<<: *qwen3_5-27b, name: Qwen/Qwen3.5-397B-A17B, model_type: qwen3_5_moe_text, num_hidden_layers: 60,
   hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 2, linear_num_value_heads: 64, num_experts: 512,
   num_experts_per_tok: 10, moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024}
mixtral-8x7b:
  {name: mistralai/Mixtral-8x7B-Instruct-v0.1, model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096,
   num_attention_heads: 32, num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 32000,
   max_position_embeddings: 32768, num_local_experts: 8, num_experts_per_tok: 2}
gpt-oss-120b: &gpt-oss-120b
  {name: openai/gpt-oss-120b, model_type: gpt_oss, num_hidden_layers: 36, hidden_size: 2880, num_attention_heads: 64,
   num_key_value_heads: 8, intermediate_size: 2880, vocab_size: 201088, max_position_embeddings: 131072, head_dim: 64,
   num_local_experts: 128, num_experts_per_tok: 4, sliding_window: 128, sliding_window_pattern: 2,
   quantization_config: {quant_method: mxfp4}}
gpt-oss-20b:
  {<<: *gpt-oss-120b, name: openai/gpt-oss-20b, num_hidden_layers: 24, num_local_experts: 32}
gemma-4-26b-a4b:
  {name: google/gemma-4-26B-A4B-it, model_type: gemma4_text, num_hidden_layers: 30, hidden_size: 2816,
   num_attention_heads: 16, num_key_value_heads: 8, intermediate_size: 2112, vocab_size: 262144,
   max_position_embeddings: 262144, sliding_window: 1024, attention_k_eq_v: true, global_head_dim: 512,
   num_global_key_value_heads: 2, enable_moe_block: true, num_experts: 128, top_k_experts: 8,
   moe_intermediate_size: 704}
minimax-m2.5:
  {name: MiniMaxAI/MiniMax-M2.5, model_type: minimax_m2, num_hidden_layers: 62, hidden_size: 3072,
   num_attention_heads: 48, num_key_value_heads: 8, intermediate_size: 1536, vocab_size: 200064,
   max_position_embeddings: 196608, head_dim: 128, num_local_experts: 256, num_experts_per_tok: 8,
   quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}}
deepseek-v3: &deepseek-v3
  {name: deepseek-ai/DeepSeek-V3, model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168,
   num_attention_heads: 128, intermediate_size: 18432, vocab_size: 129280, max_position_embeddings: 163840,
   first_k_dense_replace: 3, n_routed_experts: 256, num_experts_per_tok: 8, n_shared_experts: 1,
   moe_intermediate_size: 2048, kv_lora_rank: 512, qk_rope_head_dim: 64, q_lora_rank: 1536, qk_nope_head_dim: 128,
   v_head_dim: 128, quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}}
deepseek-r1:
  {<<: *deepseek-v3, name: deepseek-ai/DeepSeek-R1}
glm-5:
  {name: zai-org/GLM-5, model_type: glm_moe_dsa, num_hidden_layers: 78, hidden_size: 6144, num_attention_heads: 64,
   intermediate_size: 12288, vocab_size: 154880, max_position_embeddings: 202752, first_k_dense_replace: 3,
   n_routed_experts: 256, num_experts_per_tok: 8, n_shared_experts: 1, moe_intermediate_size: 2048, kv_lora_rank: 512,
   qk_rope_head_dim: 64, q_lora_rank: 2048, qk_nope_head_dim: 192, v_head_dim: 256, index_topk: 2048,
   index_n_heads: 32, index_head_dim: 128}
