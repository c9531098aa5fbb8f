version: 1
settings:
  nccl_comm_num: 2
variants:
  merged:
    strategies: [gm, recompute]
    gradient_merge_configs: {k_steps: 8}
  old:
    use_amp: true
    amp_loss_scaling: 128.0
