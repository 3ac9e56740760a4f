# DeepSeek V4 Flash on nodes of eight MI300Xs, with MoRI. Build the image from docker/rocm.Dockerfile.
deployment:
  model: deepseek-ai/DeepSeek-V4-Flash
  limits: {max_context: 131072}
  prefill: {groups: 1, ranks: 8, all_to_all: mori}
  decode: {groups: 1, ranks: 8, all_to_all: mori}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  failures: {slow_link: 10 GB/s}
workers:
  max: 4
  gpus: 8
  gpuResource: amd.com/gpu
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma: {resources: {rdma/roce: 1}, networks: [roce]}
podSecurityContext:
  supplementalGroups: [44, 109]  # the groups that own /dev/kfd and /dev/dri on your nodes: video and render
