format: 1
command: pkg.train --config 'a b.yaml' --lr 1.10
cwd: /shared/llama
python: /opt/venv/bin/python
name: llama
mode: torchrun
venv_script: ~/activate
vendor: nvidia
master_addr: gpu1
master_port: 29400
log_dir: /logs
stop_grace: '2.5'
hang_timeout: 600
max_restarts: 3
on_fail: notify $CLUSTERCONSOLE_NODE
bind_core_list: 0-3,8
module: true
bind_cores: true
hook: false
nodes: gpu[1-4]
include: gpu1:0-1@gpu[2-4]
num_nodes: 3
num_gpus: 2
ignore:
- gpu_xid
forward_env:
- WANDB_*
env:
- NCCL_DEBUG: WARN
- PATH:
    prepend: ~/bin
- PATH:
    append: /last
- OLD:
    unset: true
- PRICE:
    set: $5 $HOME
    literal: true
- NCCL_DEBUG:
    set: INFO
    nodes: gpu[3-4]
overrides:
  gpu[3-4]:
    python: python3.11
    vendor: amd
  gpu2:
    devices: 0-2,5
