# Saved by `clusterconsole check --save-profile`. Delete the lines that need not hold for every node.
format: 1
cpu: {sockets: 1, cores: 2, threads: 4}
memory: {size: 67108864kB, tolerance: 2%}
swap: 0
gpus: 2
ib_ports_gbps: {'mlx5_0:1': 400.0}
interfaces: [eth0]
topology:
  0: ['0000:10:00.0', '0000:11:00.0']
versions: {driver: '570.1', kernel: 6.8.0-40}
