# How to read a failed rank's output. docs/diagnosis.md describes the format.
# For each line the first entry that matches wins, so specific text stands above general text.
# An entry takes what it leaves out from the first entry with the same cause, which may be there only to define it.
# Text that has other causes too gets `confidence: probable`.
version: 1

harmless:
  - 'NET/Plugin ?:'
  - 'Address family not supported by protocol'
  - 'destroy_process_group\(\) was not called'
  - 'process group has NOT been destroyed'
  - 'OVERFLOW! Rank \d+ Skipping step'
  - 'Setting OMP_NUM_THREADS environment variable'
  - 'setlocale'
  - 'to enable device-side assertions'
  - 'errors might be asynchronously reported'
  - 'For debugging consider passing'
  - 'Search for `?\w+Error\w*.? in https?://'
  - 'NET/IB ?: No device found'
  - 'resource_tracker'
  # The hub's client tries again, and raises if it gives up.
  - '^.* thrown while requesting (HEAD|GET) '
  - 'Call to ibv_\w+ failed.*retrying'
  - 'connect returned .*retrying'
  - "Unable to initialize backend '(tpu|rocm)'"
  - 'Unable to register cu\w+ factory'
  - 'Could not load dynamic library'
  - 'df: \S+/autotune'
  - 'Failed to import from vllm\._C'
  - 'No available shared memory broadcast block'
  - 'which can lead to (system instab|low RCCL|variability)'
  # Stock advice, which names faults that did not happen.
  - '^\s*(\[\w+\]:? ?)?(Possible )?(Solution|Cause)s?( ?:|$)'

signatures:
  - cause: gpu-ecc
    class: hardware
    title: hit an uncorrectable GPU memory error
    blame: always
    advice: Exclude the node and resume from a checkpoint. Have the GPU reset, and its row remapping checked.
    match:
      - 'uncorrectable ECC error'
      - 'Error_?ECC_?Uncorrectable'
      - 'Xid \(PCI:[^)]*\): (48|94|95|140|171|172),'
      - 'HBM MULTI.BIT ECC ERROR'
      - 'hipErrorECCNotCorrectable'
      - 'HSA_STATUS_ERROR_MEMORY_ECC'

  - cause: nvlink-error
    class: hardware
    title: hit an uncorrectable NVLink error
    blame: always
    advice: Exclude the node, and check its NVLink state and error counters.
    match:
      - 'uncorrectable NVLink error'
      - 'Error_?NVLINK_?Uncorrectable'
      - 'Xid \(PCI:[^)]*\): 74,'
  - cause: nvlink-error
    confidence: probable
    title: cannot use an NVLink that its GPUs have
    match: ['P2P is disabled between NVLINK connected GPUs']

  - cause: gpu-lost
    class: hardware
    title: lost its GPU
    blame: always
    explains: true
    advice: Exclude the node. It needs a reboot, and repair if this happens again.
    match:
      - 'GPU is lost'
      - 'GPU_?Is_?Lost'
      - 'Unable to determine the device handle for GPU.*Unknown Error'
      - 'fallen off the bus'
      - 'Xid \(PCI:[^)]*\): 79,'
  - cause: gpu-lost
    confidence: probable
    match: ['nvmlDeviceGetHandleBy.* failed: Unknown Error']

  - cause: fabric-manager-down
    class: config
    title: cannot use its GPU, as the fabric manager is not running
    blame: alone
    explains: true
    advice: >-
      Install the Fabric Manager whose version matches the driver, and start it (`systemctl status
      nvidia-fabricmanager`). The GPUs can look healthy meanwhile.
    match:
      - 'system not yet initiali[sz]ed'
      - '(cudaError|CUDA_ERROR_)System_?Not_?Ready'
  - cause: fabric-manager-down
    title: cannot use NVLink SHARP, which the fabric manager sets up
    confidence: probable
    advice: >-
      NCCL_NVLS_ENABLE=0 gets the job running. To repair the node, stop Fabric Manager, reset its GPUs, and start it
      again.
    unless: ['out of memory']
    match:
      - 'Failed to bind NVLink SHARP'
      - 'transport/nvls\.cc:\d+ NCCL WARN Cuda failure'
      - 'error in the Fabric Manager or NVSwitch'
  - cause: fabric-manager-down
    title: cannot reach the GPUs of its NVLink domain
    confidence: probable
    advice: Check nvidia-imex and /dev/nvidia-caps-imex-channels on the node. NCCL_MNNVL_ENABLE=0 does without them.
    match: ['MNNVL .*is available but not (working|supported)']

  - cause: driver-mismatch
    class: config
    title: has a GPU driver that does not match its libraries
    blame: alone
    explains: true
    advice: >-
      Reboot after a driver upgrade. If the driver is too old, upgrade it, or install a build for an older CUDA. For
      errors 803 and 804, take the CUDA compatibility library that hides the host's off LD_LIBRARY_PATH.
    match:
      - 'Driver/library version mismatch'
      - 'unsupported display driver ?/ ?cuda driver combination'
      - 'CUDA driver version is insufficient'
      - 'NVIDIA driver on your system is too old'
      - 'forward compatibility was attempted on non supported HW'
      - 'Lib_?Rm_?Version_?Mismatch'
      - 'cudaError(InsufficientDriver|SystemDriverMismatch|CompatNotSupportedOnDevice)'
      - 'CUDA_ERROR_(SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE)'
      - 'kernel version [\d.]+ does not match DSO version'
      - 'requirement error: unsatisfied condition: cuda'
  - cause: driver-mismatch
    confidence: probable
    advice: The driver is older than the toolkit that built this code. Upgrade it, or use a build for the driver's CUDA.
    match: ['PTX was compiled with an unsupported toolchain', 'API call is not supported in the installed CUDA driver']
  - cause: driver-mismatch
    title: found no GPU driver
    confidence: probable
    advice: Check `nvidia-smi` on the node. A container needs the GPUs passed in (`--gpus all`, or `--nv`).
    match:
      - 'Found no NVIDIA driver'
      - "couldn.t communicate with the NVIDIA driver"
      - 'NVMLError_DriverNotLoaded'
      - 'CUDA driver is a stub library'

  - cause: open-files-limit
    class: config
    title: ran out of file descriptors
    explains: true
    advice: >-
      Raise `ulimit -n` where the ranks start. For a data loader, use fewer workers, or call
      torch.multiprocessing.set_sharing_strategy("file_system"). If it takes hours to happen, files are being leaked.
    match: ['Too many open files', 'received 0 items of ancdata', '\bEMFILE\b', 'maximal number of files that could be opened']
  - cause: open-files-limit
    confidence: probable
    match: ['unable to open shared memory object \S+ in read-write mode$']
  - cause: open-files-limit
    title: could not start a thread or a process
    confidence: probable
    advice: >-
      Raise `ulimit -u`, or the container's limit on processes. Or start fewer: lower OMP_NUM_THREADS,
      OPENBLAS_NUM_THREADS, the loader's workers or Ray's num_cpus.
    match:
      - 'pthread_create.*(failed|Resource temporarily unavailable)'
      - "can.t start new thread"
      - 'Thread creation failed'
      - '\b(fork|thread): (retry: )?Resource temporarily unavailable'
  - cause: open-files-limit
    title: could not start a thread or a process
    confidence: probable
    advice: Raise `ulimit -u`, or the container's limit on processes, or start fewer workers.
    within: ['fork', 'spawn', '_execute_child', 'ThreadPoolBuild']
    match: ['Resource temporarily unavailable']

  - cause: memlock-limit
    class: config
    title: could not lock memory for RDMA
    explains: true
    advice: >-
      Make `ulimit -l` unlimited where the ranks start; a login shell may show another value. In Docker, pass
      `--ulimit memlock=-1`. If it is unlimited already, the adapter has run out of memory regions.
    match:
      - '\bibv_(reg_\w*mr\w*|create_cq\w*|create_qp\w*)\b.* failed.*Cannot allocate memory'
      - 'NET/OFI.*(Unable to register memory|Couldn.t open).*(RC: -12|Cannot allocate memory)'
      - 'set max locked memory \(ulimit -l\)'
  - cause: memlock-limit
    confidence: probable
    unless: ['Invalid argument|Bad address|not supported|Input/output']
    match: ['\bibv_(reg_\w*mr\w*|create_cq\w*|create_qp\w*)(\([^)]*\))? failed']
  - cause: memlock-limit
    confidence: probable
    fatal: true
    match: ['libfabric.*(error|register|allocate).*Cannot allocate memory']

  - cause: efa-setup
    class: config
    title: could not set up EFA or libfabric
    confidence: probable
    advice: >-
      Check `fi_info -p efa` on each node, and that all have the same recent EFA installer and aws-ofi-nccl. The
      security group must allow all traffic to and from itself, within one subnet. FI_LOG_LEVEL=warn says more.
    match:
      - 'NET/OFI.*Unable to insert remote address'
      - "NET/OFI.*Couldn.t (open|enable|bind)"
      - 'NET/OFI.*Creating new endpoint .*failed'
      - 'NET/OFI.*(GDR disabled on|GDR support reported|requires at least libfabric)'
      - 'Invalid packet type received when zero copy'
      - 'Remote feature mismatch'
      - 'EFA internal error: '
  - cause: efa-setup
    title: could not register memory with libfabric
    advice: >-
      Upgrade the EFA installer and aws-ofi-nccl to match NCCL, and check that the driver has GPUDirect RDMA. With an
      old libfabric, set FI_EFA_SET_CUDA_SYNC_MEMOPS=0.
    match: ['NET/OFI.*Unable to register memory']
  - cause: efa-setup
    role: link
    title: never got an answer over EFA
    advice: Allow all inbound and outbound traffic from the security group to itself, and keep the nodes in one subnet.
    match:
      - 'Unreachable remote'
      - 'indicates that the security group'
      - 'NET/OFI.*completed with error.*state: CREATED.*direction: SEND'
  - cause: efa-setup
    confidence: high
    title: forked, which this EFA set-up does not allow
    advice: Set FI_EFA_FORK_SAFE=1 (RDMAV_FORK_SAFE=1 for an old libfabric), or start workers with `spawn`.
    fatal: true
    match: ['libfabric EFA provider is operating in']

  - cause: ib-adapter-fault
    class: network
    title: had its own RDMA adapter fail
    blame: always
    explains: true
    advice: >-
      Exclude the node and resume from a checkpoint. Look for mlx5 errors in its kernel log; the adapter needs a reset,
      new firmware or replacing.
    unless: ['on (QP|CQ|SRQ)|work queue']
    match: ['async (fatal )?event.*(catastrophic|device fatal)', 'IBV_EVENT_DEVICE_FATAL']
  # A port that goes down may come back, and a failed transfer after it says more.
  - cause: ib-adapter-fault
    role: vague
    confidence: probable
    blame: alone
    title: saw a port of its RDMA adapter go down
    advice: Check that port's cable, transceiver and `link_downed` counter, and exclude the node until it is stable.
    match: ['NET/IB.*async (error )?event.*port err', 'IBV_EVENT_PORT_ERR']

  - cause: ib-qp-setup
    class: config
    title: could not set up an InfiniBand connection
    advice: >-
      Make NCCL_IB_HCA name only adapters that are up and on the same fabric. For RoCE, set the NCCL_IB_GID_INDEX that
      `show_gids` gives for v2, or remove it on NCCL 2.21 or later. NCCL_IB_DISABLE=1 confirms it, slowly.
  - cause: ib-qp-setup
    advice: >-
      The two adapters have no route to each other. If rails are separate networks, set NCCL_CROSS_NIC=0; otherwise
      check NCCL_IB_HCA, NCCL_IB_GID_INDEX and the RoCE routes.
    match: ['\bibv_modify_qp(\(\))? failed.*(timed out|unreachable)']
  - cause: ib-qp-setup
    match: ['\bibv_modify_qp(\(\))? failed']
  - cause: ib-qp-setup
    title: could not register memory with its RDMA adapter
    confidence: probable
    advice: >-
      GPUDirect RDMA is the usual reason: load nvidia-peermem, or confirm it with NCCL_NET_GDR_LEVEL=0. Also try
      without PyTorch's expandable_segments, and check `ulimit -l`.
    match: ['\bibv_reg_\w*mr\w*(\([^)]*\))? failed']
  - cause: ib-qp-setup
    confidence: probable
    match:
      - '\bibv_(create_\w+|alloc_pd|query_\w+)(\([^)]*\))? failed'
      - 'NET/IB.*(incompatible|different) link.?(type|layer)'
      - 'NCCL WARN Error: network \w+ not found'
      - 'Failed to initialize any NET plugin'

  - cause: ib-retry-exceeded
    class: network
    role: link
    title: got no answer from a peer over InfiniBand; either end may be at fault
    advice: >-
      At start-up the adapters cannot reach each other: check NCCL_IB_HCA, and for RoCE set the NCCL_IB_GID_INDEX that
      `show_gids` gives for v2 (often 3). In mid-run, check cables, link flaps and port counters at both ends
      (`clusterconsole check --pairs`), and consider a higher NCCL_IB_TIMEOUT.
    match:
      - 'Got (completion|CQE) .*\b(error|status)[ =:]+12\b'
      - 'IBV_WC_RETRY_EXC_ERR'
      - 'transport retry count(er)? exceeded'
      - '\bwork (item|request|completion) failed\b.{0,40}\bstatus[ =:]+12\b'

  - cause: ib-completion-error
    class: network
    role: link
    title: had an RDMA transfer fail
    advice: Run `clusterconsole check --pairs` on the two nodes. The first status in the log is the one that counts.
  - cause: ib-completion-error
    advice: >-
      A protection error usually means that GPUDirect RDMA is broken: disable PCIe ACS and the IOMMU, and load
      nvidia-peermem. NCCL_NET_GDR_LEVEL=0 confirms it.
    match: ['Got (completion|CQE) .*\b(error|status)[ =:]+(4\b|IBV_WC_LOC_PROT_ERR)']
  - cause: ib-completion-error
    confidence: probable
    advice: >-
      Read the peer's output first, as its end looks the same from here. Then run `clusterconsole check --pairs` on the
      two nodes. With EFA, check that the security group allows all traffic to and from itself.
    unless: ['handshake failed|peer closed its']
    match:
      - 'NET/OFI.*(Request|write) .*completed with error'
      - 'Unresponsive (remote|receiver)'
      - 'error CQE occurred'
      - '\bEI001[38]\b'
  - cause: ib-completion-error
    unless: ['\b(error|status)[ =:]+5\b', 'WR_FLUSH_ERR']
    match:
      - 'Got (completion|CQE) .*\b(error|status)[ =:]+(\d|IBV_WC_)'
      - 'NET/IB.*async (fatal event|event.*(catastrophic|fatal|work queue error))'
  # A flush follows an earlier error.
  - cause: ib-completion-error
    role: vague
    confidence: low
    match: ['Got (completion|CQE) .*\b(error|status)[ =:]+(5\b|IBV_WC_WR_FLUSH_ERR)']

  - cause: no-interface
    class: config
    title: found no network interface to use
    advice: Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that this node has; `ip -br addr` lists them.
    match:
      - 'no (socket|usable listening) interface found'
      - 'NET/Socket ?: no interface found'
      - 'is neither AF_INET'
      - 'Unable to find (address|interface) for'
      - 'Unable to find a set of common task-to-task communication interfaces'

  - cause: gloo-connect-failed
    class: config
    role: vague
    confidence: probable
    title: could not connect to the other ranks with gloo
    advice: The host name probably resolves to loopback. Set GLOO_SOCKET_IFNAME, or correct the hosts file.
    match:
      - 'connectFullMesh failed'
      - 'gloo.*\bconnect \[[^]]*\]:\d+: '

  - cause: port-in-use
    class: config
    title: could not listen, as its port is taken
    advice: >-
      Use another master port; `launch` picks a free one unless --master-port or the script fixes it. `ss -ltnp` on the
      node shows what holds this one, often an earlier run.
    match:
      - 'EADDRINUSE'
      - '(?<!\[Errno 98\] )Address already in use'
  - cause: port-in-use
    advice: The script opens a port of its own. Give each rank another, or open it on local rank 0 only.
    match: ['Address already in use']
  - cause: port-in-use
    advice: End what is left of an earlier run, or move HCCL with HCCL_IF_BASE_PORT and HCCL_NPU_SOCKET_PORT_RANGE.
    match: ['\bEI00(19|20)\b', '\bEJ0003\b', 'listen on ip.*port.* fail', 'Failed to bind the IP port']
  - cause: port-in-use
    confidence: probable
    match: ['server socket has failed to (listen|bind)', 'Failed to add port to server']

  - cause: duplicate-gpu
    class: config
    title: chose a GPU that another rank uses
    advice: Select the device from LOCAL_RANK. Check the slots, and that no machine is listed under two names.
    match: ['Duplicate GPU detected', 'Multiple Ranks are using the same GPU']

  - cause: invalid-device-ordinal
    class: config
    title: asked for a GPU that it cannot see
    advice: >-
      Start no more ranks on a node than it has visible GPUs (slots, --nproc-per-node, CUDA_VISIBLE_DEVICES), and select
      the device from LOCAL_RANK.
    match: ['invalid device ordinal', '(cuda|hip)ErrorInvalidDevice\b', 'device >= 0 && device < num_gpus', 'Invalid device id']
  - cause: invalid-device-ordinal
    title: sees no GPU
    confidence: probable
    blame: unhealthy
    advice: >-
      Check `nvidia-smi` on the node, CUDA_VISIBLE_DEVICES, that the job or container was given GPUs, and that PyTorch
      is a GPU build.
    match:
      - 'No (CUDA|HIP) GPUs are available'
      - 'no (CUDA|ROCm)-capable device is detected'
      - 'only supported with GPUs, no GPUs found'
      - 'CUDA_ERROR_NO_DEVICE'
      - 'CUDA driver initialization failed'

  - cause: visible-devices-conflict
    class: config
    title: found GPU visibility variables that conflict
    advice: Keep one variable. The masks apply one after the other, and Slurm can set the ROCR one on NVIDIA nodes too.
    match:
      - "(don.t|do not) set ROCR_VISIBLE_DEVICES"
      - 'use \w+_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES'
      - 'Inconsistent values found.*_VISIBLE_DEVICES'
      - 'HIP_VISIBLE_DEVICES contains more devices than ROCR_VISIBLE_DEVICES'

  - cause: stale-file-handle
    class: resources
    title: hit a stale file handle on a shared file system
    blame: unhealthy
    advice: Put caches (TRITON_CACHE_DIR, HF_DATASETS_CACHE and the like) on a local disk; otherwise check the mount.
    match: ['Stale (NFS )?file handle']

  - cause: shm-exhausted
    class: resources
    title: ran out of shared memory
    blame: unhealthy
    explains: true
    advice: Enlarge /dev/shm (containers get 64 MB without --shm-size or --ipc=host), or clear it of leftover segments.
    match:
      - 'killed by signal: Bus error'
      - 'Unexpected bus error encountered in worker'
      - 'Error while creating shared memory segment'
      - 'failed to extend /dev/shm'
      - 'posix_fallocate failed ?: No space left'
      - 'No space left on device.*(/dev/shm|/torch_\d|/psm_)'
      - '(/dev/shm|</torch_\d|shared memory).*No space left on device'
      - 'out of shared memory'
      - 'unable to allocate shared memory'
      - 'Please check that /dev/shm'
      - 'unable to write to file </torch_'
  - cause: shm-exhausted
    within: ['multiprocessing/(synchronize|shared_memory|heap)', '_share_(fd|filename)_']
    match: ['No space left on device']
  - cause: shm-exhausted
    confidence: low
    match:
      - 'failed \(exitcode: -7\)'
      - 'exits with return code = -7\b'
      - 'Fatal Python error: Bus error'
      - 'Caught signal 7 \(Bus error'
      - 'Bus error +\(core dumped\)'
      - '(terminated with signal|died with <Signals\.) ?SIGBUS'

  - cause: disk-full
    class: resources
    title: ran out of disk space
    blame: unhealthy
    advice: >-
      Free space or quota (`df -h`, `df -i`, `quota`), keep fewer checkpoints, or move TMPDIR and the caches. Treat the
      checkpoint that was being written as damaged.
    match:
      - 'No space left on device'
      - 'Disk quota exceeded'
      - 'Not enough (free )?disk space\. Needed'
      - 'OutOfDiskError'
      - "local disk.s utilization is over capacity"
      - 'database or disk is full'

  - cause: storage-io-error
    class: resources
    title: could not read or write its storage
    confidence: probable
    blame: unhealthy
    advice: >-
      Run it again. If it comes back, check the file system: free space and quota, the mount, and the node's kernel log.
      Fewer loader workers ease the load. Treat a checkpoint that was being written as damaged.
    unless: ['\bUCX\b|ibv_|NET/(IB|OFI)|libfabric|MPID']
    match:
      - 'Input/output error'
      - 'Remote I/O error'
      - 'Transport endpoint is not connected'
      - 'Cannot send after transport endpoint shutdown'
      - 'Structure needs cleaning'
      - '\[Errno 27\] File too large'
      - 'PytorchStreamWriter failed writing file'
      - 'inline_container.*unexpected pos \d+ vs \d+'
      - 'basic_ios::clear: iostream error'
      - 'disk I/O error'
      - '\[Errno (6|19|70|103|107|112)\] [^:]+: .?/'
  - cause: storage-io-error
    title: could not lock a file
    advice: This file system has no working locks. Put the cache or build folder on a local disk, or mount it with flock.
    match: ['No locks available', 'FileSystem does not appear to support flock', 'unable to lock file, errno']
  - cause: storage-io-error
    title: found its file system read-only
    advice: Write somewhere else (HOME, HF_HOME, TMPDIR), or take :ro off its --mount. If it was writable before, the kernel log says why it is not.
    match: ['Read-only file system']

  - cause: shared-cache-race
    class: resources
    title: read a cache that another process was writing
    confidence: probable
    advice: >-
      Give each node a cache on its local disk (TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR, TORCH_EXTENSIONS_DIR), or
      build on one rank first. If it comes back, delete the cache.
  # The ranks that waited for another to build an extension say this if that build fails.
  - cause: shared-cache-race
    role: vague
    match: ['torch_extensions/\S+\.so: cannot open shared object file: No such file']
  - cause: shared-cache-race
    within:
      - '\.triton/|triton/(runtime/(cache|build)|compiler/compiler)|triton_cache|torchinductor|torch_compile_cache'
      - '_inductor/(\w+/)?(codecache|\w*cache\w*|triton_heuristics|compile_tasks)|torch_extensions/|file_baton'
      - '\.cache/(flashinfer|vllm|deep_gemm)|\.deep_gemm|matmul_ext\.py|numba/core/caching'
    unless: ["directory: '(ninja|[\\w/.-]*\\b(nvcc|gcc|g\\+\\+|cc|ptxas|ldconfig|which))'|\\.h: No such|\\blib[\\w+-]+\\.so[.\\d]*: cannot"]
    match: &half-written
      - 'No such file or directory'
      - 'FileNotFoundError'
      - 'File exists'
      - 'Directory not empty'
      - 'Text file busy'
      - 'Device or resource busy'
      - 'file too short'
      - 'invalid ELF header'
      - 'JSONDecodeError'
      - 'UnpicklingError'
      - 'Ran out of input'
      - 'ArrowInvalid: (Tried reading schema|Expected to (be able to )?read|Not an Arrow file)'
      - 'mmap length is greater than file size'
  - cause: shared-cache-race
    advice: >-
      Let one rank load it first, behind a barrier, or fill the cache before the job. Or give each node a cache of its
      own (HF_HOME, HF_MODULES_CACHE). If it comes back, delete the cache.
    within: ['transformers_modules|dynamic_module_utils']
    match:
      - 'module .transformers_modules\.'
      - "No module named .transformers_modules\\."
      - 'No such file or directory: .*transformers_modules'
  - cause: shared-cache-race
    advice: >-
      Let one rank download and prepare the data first, behind a barrier, or do it before the job. Or give each node a
      cache of its own (HF_HOME, HF_DATASETS_CACHE).
    within:
      - 'huggingface/datasets|datasets/(builder|arrow_writer)|in (_map_single|_chmod_and_move)|\.incomplete|torch/hub\.py'
      - 'filelock/|cache-\w+\.arrow|index-cache|_indexmap_|streaming/base/shared|datasets/(arrow_dataset|table)\.py.*in _?memory_mapped|megatron/\S+_dataset\.py.*numpy\.load'
    match: *half-written

  - cause: checkpoint-race
    class: code
    title: saved or deleted a checkpoint at the same time as another rank
    confidence: probable
    advice: >-
      Let one rank make, rename and delete checkpoint folders, with a barrier before the others use them, and make
      folders with exist_ok=True. On a shared disk, turn off save_on_each_node. A newer framework may have the fix.
    within:
      - 'in \w*(save|rotate|remove|delete|cleanup)\w*(checkpoint|ckpt|model)\w*|tmp-checkpoint|in _?rmtree\w*'
      - '(checkpoint|ckpt).*in (makedirs|mkdir|rename|replace|move|_?save\w*)\b|torch\.save\('
      - 'File exists: .*(checkpoint|ckpt)|Directory not empty: .*(checkpoint|ckpt)'
    match:
      - 'No such file or directory'
      - 'File exists'
      - 'Directory not empty'
      - 'Device or resource busy'
      - 'Parent directory .* does not exist'
      - 'Destination path .* already exists'
  - cause: checkpoint-race
    title: made a folder that another rank had just made
    advice: Make it with exist_ok=True, or on one rank only, followed by a barrier.
    unless: ['cache']
    match: ['FileExistsError']
  - cause: shared-cache-race
    match: ['FileExistsError']

  - cause: corrupt-checkpoint
    class: config
    title: could not load a checkpoint that is damaged or incomplete
    advice: >-
      Resume from an earlier checkpoint, or download the file again; compare its size with the others'. Write to a
      temporary name and rename, from one rank, so that a crash leaves no half file.
    match:
      - 'PytorchStreamReader failed (reading|locating)'
      - 'Error while deserializing header'
      - 'MetadataIncompleteBuffer'
      - 'The file might be corrupted'
      - 'Invalid magic number; corrupt file'
      - 'storage has wrong (byte )?size'
  - cause: corrupt-checkpoint
    confidence: probable
    within: ['serialization\.py|torch\.load|safetensors|checkpoint|ckpt|\.pth?\b|load_state_dict']
    match:
      - 'Ran out of input'
      - '^EOFError$'
      - 'invalid load key'
      - 'pickle data was truncated'
      - 'BadZipFile'
      - 'Unable to load weights from'
      - 'DataLossError'
  - cause: corrupt-checkpoint
    confidence: probable
    within: ['_open_zipfile_reader|PyTorchFileReader']
    match: ['\[Errno 22\] Invalid argument']
  - cause: corrupt-checkpoint
    confidence: probable
    within: ['in _?(load|resume|restore)\w*(checkpoint|ckpt)|trainer_state|in load_from_json|in read_metadata']
    match: ['JSONDecodeError', 'No such file or directory: .*(trainer_state\.json|\.metadata|\.distcp)']

  - cause: gpu-oom
    class: resources
    title: ran out of GPU memory
    advice: >-
      Lower the batch or sequence size, checkpoint activations, or shard the model over more GPUs. If this process held
      little of the memory, look for other processes on the GPU, and for ranks that all use GPU 0.
  # Outside PyTorch's allocator, which would say how much this process holds.
  - cause: gpu-oom
    confidence: probable
    advice: >-
      Look for other processes on the GPU, and for ranks that all use GPU 0; otherwise use less of its memory. If the line
      pins host memory, it is host RAM that ran out.
    match: ['\b(CUDA|HIP) error: out of memory', 'NVML_SUCCESS == .*CUDACachingAllocator']
  - cause: gpu-oom
    match:
      - '\b(CUDA|HIP|XPU|NPU|HPU)( runtime)?( error| failure)?:?( \d+)? .?out of memory'
      - '\[(CUDA|HIP)\]: .{0,24}out of memory'
      - 'CUDA_ERROR_OUT_OF_MEMORY'
      - 'cudaErrorMemoryAllocation'
      - 'hipErrorOutOfMemory'
      - 'torch\.(cuda\.)?OutOfMemoryError'
      - 'Failed to CUDA (calloc|malloc)'
      - 'PT_DEVMEM Allocation failed'
      - 'RESOURCE_EXHAUSTED: Out of memory'
      - 'cuda runtime error \(2\) ?: out of memory'
      - 'RESOURCE_EXHAUSTED:.*(allocat|Ran out of memory)'
      - 'OOM when allocating tensor'
      - 'HSA_STATUS_ERROR_OUT_OF_RESOURCES.*Free mem ?: 0 MB'
      - 'Failed to allocate \S+ bytes of NPU memory'
      - '\bE(I0011|L0004)\b'
      - 'Out of memory error on GPU'
  - cause: gpu-oom
    title: has too little GPU memory for its KV cache
    advice: >-
      Lower the context length (max_model_len), the batch or the concurrency, give the engine a larger share of the GPU
      (gpu_memory_utilization, --mem-fraction-static), or use more GPUs.
    match:
      - 'No available memory for the cache blocks'
      - 'larger than the available KV cache memory'
      - 'larger than the maximum number of tokens that can be stored in KV cache'
      - '(Prefill|Decode) out of memory'
      - 'Not enough memory\. Please try to increase'
  # What a library says when it is the first to need the GPU after some other fault.
  - cause: gpu-oom
    confidence: probable
    title: could not start a GPU library, most often for lack of GPU memory
    advice: >-
      Free GPU memory or use less. If there is plenty, run with CUDA_LAUNCH_BLOCKING=1: an index out of range, or a
      library built for another CUDA, ends in this error too.
    unless: ['VERSION_MISMATCH|ARCH_MISMATCH']
    match:
      - '(failed to|could not|cannot) create (a )?cu(blas|dnn|solver|sparse) handle'
      - '(create cu(blas|dnn|solver|sparse)|cu(blas|dnn|solver|sparse) create) handle fail'
      - '\b(CU|HIP)(BLAS|DNN|SOLVER|SPARSE)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)'
      - 'Unable to find a valid cuDNN algorithm'

  - cause: host-oom
    class: resources
    confidence: probable
    title: was killed, most likely for lack of host memory
    advice: >-
      This is host RAM, not GPU memory. Give the job more (--mem, or the container's limit), use fewer loader workers or
      less CPU offload, or load checkpoints in shards and not whole on every rank.
    match:
      - 'is killed by signal: Killed'
      - 'failed \(exitcode: -9\)'
      - 'exits with return code = -9\b'
      - '(terminated with signal|died with <Signals\.) ?SIGKILL'
      - 'Signal 9 \(SIGKILL\) received by PID'
      - 'exited on signal 9\b'
      - 'line \d+: +\d+ Killed\b'
      - 'failed with (an )?exit ?code[= ]-?9\b'
  # A parent's word on its worker, whose pipe it then fails to read.
  - cause: host-oom
    fatal: true
    match: ['Exit code: -9\b']
  - cause: host-oom
    confidence: high
    title: ran out of host memory
    match:
      - 'oom[-_]kill event'
      - 'Out of memory: Kill(ed)? process'
      - "DefaultCPUAllocator: (can't allocate|not enough) memory"
      - '^(\w+\.)*_?(Array)?MemoryError\b'
      - 'killed due to (the node running low on memory|memory pressure)'
      - 'ray\.exceptions\.OutOfMemoryError'
      - 'RayOutOfMemoryError'
      - 'task \d+: Out Of Memory'
      - 'Exceeded (job|step) memory limit'
      - '\bOOMKilled\b'
  - cause: host-oom
    title: could not allocate host memory
    advice: >-
      Give the job more host RAM, or use less. If there is plenty, look at `ulimit -v`, vm.max_map_count and
      vm.overcommit_memory.
    match:
      - 'std::bad_alloc'
      - '\[Errno 12\] Cannot allocate memory'
      - 'unable to mmap .*Cannot allocate memory'
      - 'ObjectStoreFullError'
      - 'ArrowMemoryError'

  - cause: gpu-busy
    class: resources
    title: found its GPU busy or unavailable
    blame: unhealthy
    advice: End the processes that hold the GPU, often those of an earlier run, and check its compute mode.
    match:
      - 'device(s|\(s\))? (is/are|are|is) busy or unavailable'
      - 'cudaErrorDevicesUnavailable'
      - 'Maybe the last training process is running'
      - 'TPU is already in use'
      - 'open\(/dev/(accel|vfio)\S*\): Device or resource busy'
      - 'NeuronCore\(s\) not available'
  - cause: gpu-busy
    title: found its GPU's memory held by something else
    advice: End the other processes on the GPU, or ask for less of it (gpu_memory_utilization, --mem-fraction-static).
    match:
      - 'on startup is less than desired GPU memory utilization'
      - 'Error: The memory capacity is unbalanced'
      - 'Error in memory profiling\. Initial free memory'

  - cause: hpu-acquire-failed
    class: resources
    title: could not acquire its Gaudi card
    blame: unhealthy
    advice: A card serves one process. Look for leftover processes or too many slots, then at the driver's log.
    match: ['Device acquire failed']

  - cause: device-assert
    class: code
    title: failed an assertion in a GPU kernel
    explains: true
    advice: >-
      This is usually an index out of range. Keep token ids, labels and positions within the embeddings and classes, and
      resize the embeddings after adding tokens. A run on the CPU names the line.
    match:
      - 'device-side assert triggered'
      - 'block: \[[^]]*\], thread: \[[^]]*\] Assertion'
      - 'cudaErrorAssert'
      - 'Device-side assertion .* failed'

  - cause: illegal-memory-access
    class: code
    title: made an illegal memory access on the GPU
    blame: repeat
    advice: >-
      Reproduce it with CUDA_LAUNCH_BLOCKING=1, as the traceback may point at the wrong call. Suspect custom or fused
      kernels and very large tensors; if it stays with one GPU, suspect that GPU.
    match:
      - 'illegal memory access'
      - '(cudaError|CUDA_ERROR_)Illegal_?Address'
      - 'CUDA error: misaligned address'
      - 'Memory access fault by GPU'
  - cause: illegal-memory-access
    confidence: probable
    match:
      - 'an illegal instruction was encountered'
      - 'HSA_STATUS_ERROR_MEMORY_(APERTURE_VIOLATION|FAULT)'
      - 'address of the MTE instruction is out of range'

  - cause: gpu-fault-unspecified
    class: hardware
    confidence: probable
    title: hit a GPU fault of no stated kind
    blame: repeat
    advice: Resume, and look for an Xid in the node's kernel log. If the fault moves between nodes, suspect the code.
    match:
      - '\b(CUDA|HIP) (error|failure):?( \d+)? .?unknown error'
      - 'CUDA unknown error'
      - 'unspecified launch failure'
      - 'cudaError(Unknown|LaunchFailure)'
      - 'CUDA_ERROR_(UNKNOWN|LAUNCH_FAILED)'
      - 'Invalid access of peer GPU memory'
      - 'HW Exception by GPU'
      - '\bGPU Hang\b'
      - 'launch timed out and was terminated'
      - 'HSA_STATUS_ERROR_EXCEPTION'
      - 'GPU requires reset'
      - 'synStatus=\d+ \[Device critical error'

  - cause: collective-mismatch
    class: code
    title: ran a different collective or model from the other ranks
    advice: Look for branches or shapes that depend on the rank or on the data.
    unless: ['inconsistent 0 params']
    match:
      - 'Detected mismatch between collectives'
      - 'Mismatched collective detected'
      - 'DDP expects same model across all ranks'
      - 'appears not to match (sizes|strides) of the same param'
      - 'inconsistent between ranks'
      - '\bEI0005\b'
      - 'disagreement between rank0 and rank'
      - 'Mismatched (allreduce|allgather|broadcast) tensor shapes'
      - 'collective mismatch error'
      - 'Forward order differs across ranks'
      - 'DistributedOperationException'
  # Said by whichever rank expected less.
  - cause: collective-mismatch
    confidence: probable
    match: ['op\.preamble\.length <= op\.nbytes', 'Message truncated ?: received \d+ bytes', 'MPI_ERR_TRUNCATE']
  # What a rank reads after the exchange of sizes has timed out.
  - cause: collective-mismatch
    role: timeout
    confidence: low
    match: ['DDP expects same model across all ranks']

  - cause: nan-loss
    class: code
    title: stopped on a loss or gradient that is not finite
    blame: repeat
    advice: >-
      Use bf16 in place of fp16, lower the learning rate, and look at the batch if it comes back at the same step. If it
      follows one GPU, suspect silent corruption.
    match:
      - 'found (NaN|Inf) in (local )?(grad|forward|loss)'
      - 'Unexpected result (nan|-?inf)'
      - 'Current loss scale already at minimum'
      - 'Minimum loss scale reached'
      - 'returned nan values in its'
      - '^[\w.]*(Error|Exception): .*\b(loss|grad\w*)\b.{0,40}\b(nan|non-?finite|not finite)\b'
      - '^[\w.]*(Error|Exception): .*\b(nan|non-?finite)\b.{0,30}\b(loss|grad\w*)\b'
      - '\bLoss is (nan|inf)\b.*stopping'
      - '^FloatingPointError: .*\b(nan|inf)\b'
      - 'probability tensor contains either'
      - 'gradients from `parameters` is non-finite'

  - cause: segfault
    class: code
    title: crashed with a segmentation fault
    blame: repeat
    advice: Set PYTHONFAULTHANDLER=1, and check that compiled extensions match the framework.
    match:
      - 'Segmentation fault'
      - 'failed \(exitcode: -11\)'
      - 'exits with return code = -11\b'
      - '(terminated with signal|died with <Signals\.) ?SIGSEGV'
      - 'SIGSEGV received at time'
      - 'Segfault encountered'
  - cause: segfault
    title: corrupted its memory and aborted
    confidence: probable
    match: ['double free or corruption', '\b(free|malloc|munmap_chunk)\(\): (invalid|corrupted|unaligned|double)', 'corrupted (size vs|double-linked)']

  - cause: hangup
    class: config
    title: was hung up on
    fatal: true
    advice: The terminal that controlled it closed. Run the job detached, as in tmux; nohup does not protect torchrun.
    match: ['Process \d+ got signal: 1\b', 'Received (1|Signals\.SIGHUP) death signal']

  - cause: binary-mismatch
    class: config
    title: loaded code that was built for other versions of its libraries
    explains: true
    advice: >-
      Reinstall or rebuild the package that the error names for this PyTorch and CUDA (`pip install --no-cache-dir
      --no-build-isolation`), clear ~/.cache/torch_extensions, and take other CUDA or NCCL copies off LD_LIBRARY_PATH.
    match:
      - 'undefined symbol'
      - 'version .?lib\w+\.so[\w.]*.? not (found|defined)'
      - 'compiled with different CUDA (major )?versions'
      - 'operator torchvision::\w+ does not exist'
      - "Couldn.t load custom C\\+\\+ ops"
      - 'cuDNN version incompatibility'
      - 'Loaded runtime CuDNN library: .* but source was compiled with'
      - 'CUDNN_STATUS_(SUBLIBRARY_)?VERSION_MISMATCH'
      - 'Mismatched NCCL version'
      - '\bEI0008\b'
  - cause: binary-mismatch
    advice: Install the NumPy that the package was built for (often `numpy<2`), or upgrade the package.
    match: ['may indicate binary incompatibility', 'numpy\.core\.multiarray failed to import', 'Error: Numpy is not available']
  - cause: binary-mismatch
    advice: >-
      The C or C++ runtime is older than this binary needs. Update libstdc++ (in conda, libstdcxx-ng), use a newer image,
      or build the package on this system.
    match: ['\b(GLIBC|GLIBCXX|CXXABI)_[\d.]+.? not found']
  - cause: binary-mismatch
    title: cannot build an extension, as the CUDA toolkit is not the one that PyTorch was built with
    advice: Point CUDA_HOME at the toolkit of `torch.version.cuda`, or install the PyTorch build for this toolkit.
    match:
      - 'Installed CUDA version \S+ does not match'
      - 'detected CUDA version .* mismatches the version'
      - 'Unsupported gpu architecture'
      - 'unsupported GNU version'
  - cause: binary-mismatch
    title: runs a build that has no kernels for its GPU
    advice: >-
      Install builds of PyTorch and its extensions for this GPU's architecture, or rebuild them with it in
      TORCH_CUDA_ARCH_LIST (PYTORCH_ROCM_ARCH for AMD).
    match:
      - 'no kernel image is available'
      - 'invalid device function'
      - 'ErrorNo(BinaryForGpu|KernelImageForDevice)'
      - 'device kernel image is invalid'
      - 'Torch not compiled with CUDA enabled'
      - "package doesn.t have (NCCL|MPI) built in"
      - 'FlashAttention only supports Ampere'
      - 'TensileLibrary\S*: .* for GPU arch'
  - cause: binary-mismatch
    confidence: probable
    explains: false
    title: needs a version of a CUDA library that it cannot find
    advice: >-
      The package was built for another CUDA. Install its build for `torch.version.cuda`; or install the library that it
      names, and put that on LD_LIBRARY_PATH.
    match: ['Error: .*\blib(cudart|cublas\w*|cusparse\w*|cusolver|nvrtc|torch_cuda\w+)\.so[.\d]*: cannot open shared']
  - cause: binary-mismatch
    confidence: probable
    title: ran an instruction that its CPU lacks
    advice: Rebuild the extension on this kind of node, and clear ~/.cache/torch_extensions if the nodes share it.
    match: ['Illegal instruction', 'failed \(exitcode: -4\)', 'exits with return code = -4\b']
  - cause: binary-mismatch
    confidence: probable
    explains: false
    title: has packages whose versions do not fit together
    advice: Install the versions that the project pins, the same on every node; `pip check` lists the conflicts.
    match:
      - 'is required for a normal functioning of this module, but found'
      - 'Version mismatch: The cluster was started with'
      - 'jaxlib (is )?version .* (incompatible|requires)'
      - 'VersionConflict'
      - 'Descriptors cannot (not )?be created directly'

  - cause: bad-arguments
    class: config
    title: refused its arguments
    advice: Correct the argument or setting that the error names. `launch --dry-run` shows each rank's exact command.
  - cause: bad-arguments
    advice: Accept `--local-rank` and `--local_rank` in the script, or have the launcher set only LOCAL_RANK, as torchrun does.
    match: ['error: unrecognized arguments:.* --local.rank\S*']
  - cause: bad-arguments
    match:
      - ': error: (unrecognized arguments|the following arguments are required|argument \S+:|ambiguous option|one of the arg)'
      - '^Error: (No such (option|command)|Missing (option|argument)|Invalid value for|Got unexpected extra)'
      - 'Some (specified arguments|keys) are not used by the HfArgumentParser'
      - 'FATAL Flags parsing error'
      - 'Could not consume arg'
      - "^Could not (override|append to config\\.|find) .*'"
      - '\bEI00(01|04|14|16|17)\b'
      - 'Unexpected task registered with task'
  - cause: bad-arguments
    title: has batch sizes that do not agree
    advice: Make the global batch size equal the micro batch times the accumulation steps times the data-parallel ranks.
    match: ['Check batch related parameters', 'global.batch.size.* not divisible by']
  - cause: bad-arguments
    title: was not given the variables of a distributed launch
    advice: Start it with a launcher that sets RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
    within: ['environ|env://']
    match: ['environment variable \w+ expected, but not set', "^KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE|MASTER_(ADDR|PORT))'"]
  - cause: bad-arguments
    title: asked for more ranks or GPUs than there are
    confidence: probable
    advice: Make the number of ranks and the parallel sizes agree with the GPUs that the job has (`ray status`, the slots).
    match:
      - 'not enough slots available in the system'
      - 'number of required GPUs exceeds'
      - 'Cannot provide a placement group'
      - '(actor|task) is not schedulable'
      - 'Total available GPUs \S+ is less than total desired'
      - 'World size \(\d+\) is larger than the number of available GPUs'
      - 'You requested gpu.*But your machine only has'
      - 'Mesh should not be bigger than default world size'
      - 'does not match the number of (tasks|nodes)'
  - cause: bad-arguments
    title: has sizes that do not divide evenly
    confidence: probable
    advice: Choose parallel sizes that divide the world size, the heads, the layers and the vocabulary, or pad these.
    match: ['(Assertion|Value|Runtime)Error: .*\b(is not|must be|should be|not) (evenly )?divisible by']
  - cause: bad-arguments
    title: refused its configuration
    confidence: probable
    match:
      - '\b(Misconfiguration|ConfigComposition|MissingConfig|OverrideParse)Exception'
      - '\b(MissingMandatoryValue|ConfigAttributeError|ConfigKeyError|InterpolationKeyError|DeepSpeedConfigError)\b'
      - 'validation errors? for \w*(Config|Arg|Settings)'
      - 'DeepSpeed config values that mismatch'
      - 'yaml\.\w+\.(Scanner|Parser|Constructor)Error'
      - 'HFValidationError'
      - 'Expected a string path to an existing deepspeed config'
  - cause: bad-arguments
    title: refused its configuration
    confidence: probable
    within: ['in (_?validate_\w*(args|config)|_?verify_\w+|parse_args\w*|get_train_args|_do_\w+_check|__post_init__)\b']
    match: ['^(Value|Assertion)Error\b']

  - cause: missing-module
    class: config
    title: lacks a module or program
    advice: >-
      Install it on every node, or activate its environment there: a shell over SSH has another PATH, PYTHONPATH and
      LD_LIBRARY_PATH. `launch --dry-run` shows each node's; set them with --python or --venv-script.
      With --setup, see that it installs this too.
    match:
      - 'No module named'
      - 'Ninja is required to load'
      - "No such file or directory: 'ninja'"
      - 'ImportError: .*cannot open shared object file: No such file'
      - 'error while loading shared libraries'
      - '(OS|Runtime)Error: .*cannot open shared object file: No such file'
      - 'Unable to load NCCL library'
      - 'PackageNotFoundError'
      - 'ImportError: .*(not installed|pip install|not found in your environment|requires the )'
      - '(Could not load library|Unable to load any of) \W?libcu'
  - cause: missing-module
    exit_code: 127
    match: ['command not found', ': not found$', 'env: .*No such file or directory']
  - cause: missing-module
    title: lacks the tools to build an extension
    explains: true
    advice: Install the CUDA toolkit, a C++ compiler and Python's headers on every node, and set CUDA_HOME; or prebuild it.
    match:
      - 'CUDA_HOME (environment variable is not set|does not exist)'
      - "No such file or directory: '[^']*\\b(nvcc|gcc|g\\+\\+|hipcc|ptxas)'"
      - 'fatal error: \S+\.h: No such file'
      - 'Failed to find C compiler'
      - '\bld: cannot find -l'
      - '\b(nvcc|c\+\+|g\+\+): (command )?not found'
  - cause: missing-module
    confidence: probable
    title: has a version of a package that lacks what it imports
    advice: Install the version of that package that the project pins, the same on every node.
    unless: ['circular import']
    match: ['ImportError: cannot import name']
  - cause: missing-module
    confidence: probable
    title: could not build an extension
    advice: The compiler's own error is above this one. Check nvcc, the C++ compiler and the libraries that it names.
    match: ['Error building extension', 'Unable to JIT load the \w+ op']

  - cause: remote-service-error
    class: network
    title: got no good answer from a service outside the job
    confidence: probable
    advice: >-
      Run it again, and give the client retries and a longer time-out. Better, fetch what it needs beforehand, and run
      offline (HF_HUB_OFFLINE=1, WANDB_MODE=offline). If it always fails, check the nodes' DNS, proxy and firewall.
  - cause: remote-service-error
    title: was refused by a service outside the job
    passing: false
    advice: >-
      Check the name that it asks for, and give every node the credentials (HF_TOKEN, WANDB_API_KEY, the cloud's keys).
      WANDB_MODE=offline does without W&B.
    match:
      - 'api_key not configured'
      - 'No API key configured'
      - '\b40[134] Client Error'
      - 'HTTP Error 40[134]\b'
      - '\b(GatedRepo|RepositoryNotFound|NoCredentials|DefaultCredentials)Error'
      - 'wandb\.errors\S*\.AuthenticationError'
      - 'trying to access a gated repo'
      - 'An error occurred \((40[13]|AccessDenied|ExpiredToken|InvalidAccessKeyId)\w*\)'
  - cause: remote-service-error
    title: was told by a service outside the job to slow down
    advice: >-
      Every rank asks at once. Download beforehand or on one rank, and run offline (HF_HUB_OFFLINE=1,
      HF_DATASETS_OFFLINE=1); otherwise retry with back-off.
    match: ['Too Many Requests', '\bSlowDown\b', 'RateLimitError']
  - cause: remote-service-error
    unless: ['ParamValidation']
    match:
      - '^(requests|urllib3?|httpx|httpcore|aiohttp|http\.client|ssl|botocore|boto3|s3transfer|gcsfs|azure)\.[\w.]+(:|$)'
      - '^(google\.(api_core|auth|resumable_media)|openai|mlflow|comet_ml|neptune|clearml)\.[\w.]+(:|$)'
      - '^wandb\.[\w.]*(Comm|Service\w*|Mailbox|Timeout)Error'
      - '\b(HfHubHTTP|LocalEntryNotFound|HTTP|URL|SSL|EndpointConnection|ReadTimeout|ChunkedEncoding)Error: '
      - 'HTTPS?ConnectionPool\('
      - 'AWS Error [A-Z_]+'
      - '\b5\d\d Server Error'
      - "[Cc]ouldn.t (connect to|reach) .*(https?://|on the Hub)"
      - 'Run initialization has timed out'
      - 'curlCode: \d+'
      - 'curl .*: exit \d+ \(read\)'
  - cause: remote-service-error
    within: ['/(urllib3?|http|requests|httpx|aiohttp|huggingface_hub|botocore|s3fs|gcsfs|webdataset|wandb|mlflow)/']
    match:
      - '^(socket\.\w+|TimeoutError|Connection\w*Error|BrokenPipeError)\b'
      - 'Network is unreachable'
      - 'No route to host'
      - 'Consistency check failed: file should be of size'

  - cause: missing-file
    class: config
    title: could not find a file
    advice: Check the path, and the directory that it is relative to. If only some nodes fail, it is not shared or not mounted there. A container sees it only through --mount.
    match: ["can't open file", 'FileNotFoundError', '\[Errno 2\] No such file or directory']
  - cause: missing-file
    exit_code: 127
    match: ['No such file or directory']
  - cause: missing-file
    confidence: probable
    match:
      - 'Error: .*No such file or directory'
      - 'does not appear to have a file named'
      - 'no file named \S+.* found in directory'
      - 'is not a local folder and is not a valid model identifier'
      - "Can.t find a valid checkpoint at"
      - 'Error: .*\b(file|directory|folder|path)\b.* does not exist'
  - cause: missing-file
    confidence: probable
    title: was not allowed to open a file
    advice: Check the path's owner and mode on that node. If it is a cache that another user made, point yours elsewhere.
    match: ['\[Errno 13\] Permission denied']

  - cause: store-closed
    class: echo
    role: echo
    title: lost the rendezvous store
    advice: The process that hosts the store, usually rank 0, ended or stalled. Read its output.
    unless: ['got error: .*time ?out']
    match:
      - '(recv|send)(Value|Bytes|Vector)\w* failed on SocketImpl'
      - 'failed to recv, got 0 bytes'
      - 'Failed to check the .{1,2}should dump.{1,2} flag'
      - 'ncclUniqueId from \[\d+\].*got error'
      - 'RendezvousConnectionError'
      - 'DistNetworkError: (Connection reset by peer|Broken pipe)'
      - 'RendezvousClosedError'
      - 'Coordination service has stopped'
      - 'Barrier failed because service is shutting down'
      - 'missing heartbeat response from the coordinator'
      - 'Failed to send RPC to coordination service'
      - 'Failed to connect to GCS'
  - cause: store-closed
    role: timeout
    title: timed out waiting for NCCL to start
    match: ['ncclUniqueId from \[\d+\].*got error']

  - cause: rendezvous-timeout
    class: network
    role: vague
    confidence: probable
    title: could not reach the master
    advice: >-
      Check that every node started, with the same master address, port and world size, and a node rank of its own. From
      the nodes that did not join, test that the master's name resolves and that no firewall blocks its port.
    match:
      - 'client socket has timed out'
      - 'client socket has failed to connect to any network address'
      - 'TCP client failed to connect/validate to host'
      - 'connect\(\) timed out'
      - 'DEADLINE_EXCEEDED.*RegisterTask'
  - cause: rendezvous-timeout
    within: ['rendezvous|TCPStore|_create_c10d_store|distributed/elastic']
    match:
      - 'Connection refused'
      - 'Name or service not known'
      - 'failure in name resolution'
      - '(Host|Network) is unreachable'
      - 'No route to host'
  - cause: rendezvous-timeout
    role: roll-call
    title: gave up waiting for ranks to join
    match:
      - 'Timed out after \d+ seconds waiting for (clients|workers)'
      - 'RendezvousTimeoutError'
      - '(DistStore|Runtime)Error: Socket Timeout'
      - 'wait timeout after \d+ ?ms'
      - 'Timeout waiting for key'
      - 'Timed out initializing process group in store based barrier'
      - 'Barrier timed out.*(PjRT_Client_Connect|Wait_for_all_tasks_to_register)'
      - 'GetKeyValue\(\) timed out'
      - '\bEI0015\b'
      - 'there are other ranks that didn.t finish loading'

  - cause: peer-unreachable
    class: network
    role: link
    title: could not connect to a peer
    confidence: probable
    advice: >-
      Set NCCL_SOCKET_IFNAME to an interface that all nodes share, and not loopback or a container's bridge; containers
      need --network=host. Otherwise open the firewall between the nodes.
    # Python's own sockets say [Errno n]. They lead to a hub or a tracker, and not to another rank.
    unless: ['Connection refused', '\[Errno \d|urllib|requests\.|https?(Connection|://)']
    match:
      - '\bConnect to \S+<\d+> failed'
      - 'socketPollConnect.*(connect|returned)'
      - '(NCCL|gloo|socket|UCX|btl).*No route to host'
      - 'Destination is unreachable'
      - 'MPI processes are unable to reach each other'
      - 'Open MPI failed to TCP connect'
  - cause: peer-unreachable
    role: vague
    title: could not be started over SSH
    advice: Check that the node is up, and that `ssh NODE true` works from the launching host without a question.
    match: ['^ssh: (connect to host|Could not resolve hostname) ', 'Permission denied \(publickey', '^Host key verification failed']
  # Also what a rank sees when it is slower to start than its peer was to die.
  - cause: peer-unreachable
    role: vague
    confidence: probable
    unless: ['\[Errno \d|urllib|requests\.|https?(Connection|://)']
    match:
      - '\bConnect to \S+<\d+> failed'
      - 'socket(Poll|Start)Connect'
      - 'Call to connect (returned|timeout|failed)'
      - 'No route to host'
      - '\bEI0009\b'
      - 'Call to (recv|send) .*failed ?: Connection timed out'

  - cause: collective-timeout
    class: echo
    role: timeout
    title: timed out in a collective
    advice: >-
      Check that all ranks run the same steps and collectives, and check the fabric (`clusterconsole check --pairs`). If
      the first collective hangs, try NCCL_P2P_DISABLE=1 and NCCL_SOCKET_IFNAME. If a step is only slow, raise the
      time-out. TORCH_NCCL_TRACE_BUFFER_SIZE=2000 records where each rank was.
    match:
      - 'caught collective operation timeout'
      - 'Timed out waiting \d+ ?ms for (recv|send) operation'
      - 'Timeout at NCCL work'
      - 'ran for \d+ milliseconds before timing out'
      - 'failed to pass monitoredBarrier'
      - 'collective timeout from this local rank'
  - cause: collective-timeout
    role: echo
    title: was told that another rank had timed out
    match:
      - 'Received a (global )?(dump signal|timeout)'
      - 'Observed flight recorder dump signal'
      - 'watchdog got stuck for \d+ seconds'
      - 'Heartbeat monitor timed out'
  - cause: collective-timeout
    advice: >-
      Find the rank that came late, and what it was doing. If it is only slow, raise HCCL_CONNECT_TIMEOUT and
      HCCL_EXEC_TIMEOUT. If every rank says this at the start, check the NPUs' addresses and links with `hccn_tool`.
    match:
      - '\bEI000[26]\b'
      - 'Getting socket times out'
      - 'hccl .*task timeout occurred'
      - 'wait socket establish timeout'
      - 'Notify (register|wait).* time(s|d)? ?out'
  - cause: collective-timeout
    title: gave up waiting for its other processes
    advice: >-
      This is a hang. Take the stacks of all ranks while it lasts, and check the fabric (`clusterconsole check --pairs`).
      If a step is only slow, raise the time-out that the error names.
    match:
      - 'Watchdog timeout \(self\.watchdog_timeout'
      - 'RPC call to \w+ timed out'
      - 'RayChannelTimeoutError'
      - 'Engine iteration timed out'
      - 'Barrier timed out'
      - 'Termination timeout for .* exceeded'
      - 'One or more tensors were submitted to be reduced.*shut ?down'

  - cause: peer-closed
    class: echo
    role: echo
    title: lost its connection to another rank
    advice: Read the output of the peer that it names, which may itself be a victim.
    unless: ['urllib|requests\.|botocore|aiohttp|HTTPS?Connection']
    match:
      - 'Connection closed by (remote )?peer'
      - '(Read error|writev?) \[[^]]*\]:\d+: (Connection reset|Broken pipe)'
      - '(gloo|NCCL|socketProgress|\bNet ?:|Call to (recv|send)).*Connection reset'
      - '(gloo|NCCL|socketProgress|\bNet ?:|Call to (recv|send)).*Broken pipe'
      - 'gloo.*Socket (unexpectedly )?closed'
      - '^RuntimeError: (Connection reset by peer|Broken pipe)'
      - 'Application timeout caused pair closure'
      - 'JAX distributed service detected fatal errors'
      - 'Polled an error from coordination service'
      - 'coordinator detected missing heartbeats'
      - 'tasks are unhealthy \(stopped sending heartbeats'
      - 'Task \S+ heartbeat timeout'
      - 'Connection reset by remote peer'
      - 'UCX .*Endpoint timeout'
      - 'peer process has unexpectedly disconnected'
      - 'Unresponsive receiver \(reachable by EFA device but handshake failed'
      - 'peer closed its memory registration or endpoint'
      - 'Horovod has been shut down'
      - 'OwnerDiedError'
  - cause: peer-closed
    role: wrapper
    match:
      - 'ncclRemoteError'
      - 'remote process exited or there was a network error'
      - 'NCCL communicator was aborted'
      - '\bEI0012\b'

  - cause: nccl-system-error
    class: network
    role: wrapper
    confidence: low
    title: got a system error from NCCL, with no detail
    advice: >-
      Run again with NCCL_DEBUG=WARN for the reason. The usual ones are a small /dev/shm, a wrong NCCL_SOCKET_IFNAME, and
      containers without --network=host. Older versions of NCCL also say this when a peer exits.
    match: ['ncclSystemError', 'NCCL.*\bsystem error', 'unhandled system error']
  - cause: nccl-system-error
    title: got an error from HCCL, with no detail
    advice: Read the first [ERROR] of each rank in ~/ascend/log. HCCL also says this when a peer exits or is late.
    match: ['HCCL (function )?error', 'function error: Hccl', 'call hccl api failed']

  - cause: nccl-internal-error
    class: config
    role: wrapper
    confidence: low
    title: got an internal error from NCCL, with no detail
    advice: Run again with NCCL_DEBUG=WARN for the reason, and compare NCCL's version and settings between the nodes.
    match: ['ncclInternalError', 'NCCL.*\binternal error']

  - cause: nccl-cuda-error
    class: config
    role: wrapper
    confidence: low
    title: had a CUDA call fail inside NCCL
    advice: Read the `Cuda failure` line (NCCL_DEBUG=WARN). Check GPU visibility, and that the build supports this GPU.
  - cause: nccl-cuda-error
    confidence: probable
    title: could not share GPU memory with another rank
    advice: >-
      NCCL_P2P_DISABLE=1 gets the job running. Ranks on a node must see each other's GPUs and share an IPC namespace. On
      ROCm, try HSA_ENABLE_IPC_MODE_LEGACY=0, or 1 with an old kernel.
    role: vague
    match:
      - 'peer access is not supported between these two devices'
      - 'failed to open CUDA IPC handle'
      - '(hip|cuda)Ipc(Get|Open)MemHandle\W+(failed|\d)'
      - 'IPC memory creation failed'
  - cause: nccl-cuda-error
    match: ['ncclUnhandledCudaError', 'unhandled cuda error', '\b(Cuda|HIP|ROCr) failure']

  - cause: launcher-teardown
    class: echo
    role: teardown
    title: was ended by its launcher
    advice: Read the output of the child that failed.
    match:
      - 'Sending process \d+ closing signal'
      - 'Killing subprocess \d+'
      - 'ChildFailedError'
      - 'SignalException'
      - 'Received \S+ death signal'
      - 'ProcessExitedException'
      - 'CalledProcessError: .*(torchrun|deepspeed|python[\d.]*)\W.*(non-zero exit|died with)'
      - '\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+ \*\*\*'
      - 'MPI_ABORT was invoked'
      - 'detected that one or more processes exited with non-zero status'
  # An engine's or a driver's word that one of its processes failed, whose own error comes earlier.
  - cause: launcher-teardown
    title: lost one of its own processes
    advice: Read the first error above this one. If there is none, the process was killed, most often for lack of host RAM.
    match:
      - 'See (the )?(root cause|stack ?trace|error|logs?|traceback) \(?above'
      - 'See stack trace for root cause'
      - '\b(Async)?EngineDeadError'
      - 'Engine ?(process|core) (failed to start|initialization failed)'
      - '\bproc \S+ died unexpectedly'
      - 'Worker \w+ pid \d+ died'
      - 'Rank \d+ scheduler is dead'
      - 'The (actor|worker) died (unexpectedly|because of an error raised)'
      - 'Actor(Unavailable|HandleNotFound)Error'
      - 'A worker died or was killed while executing a task'
      - 'TrainingFailedError'
      - 'Pin memory thread exited unexpectedly'
      - 'BrokenProcessPool'
      - 'One of the subprocesses has abruptly died'
  - cause: launcher-teardown
    title: lost one of its own processes, and killed itself
    advice: Read the first error above this one.
    kills: true
    match: ['Received sigquit from a child', 'SIGQUIT received.*child failed']
  - cause: launcher-teardown
    role: vague
    confidence: probable
    title: was ended by the scheduler
    advice: Resume from a checkpoint. For a time limit, ask for more time, or save and requeue before it runs out.
    kills: true
    fatal: true
    match:
      - 'CANCELLED AT \S+ DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE)'
      - '\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ \*\*\*'
      - 'PBS: job killed: walltime'
      - 'TERM_(RUNLIMIT|PREEMPT)'

  # The rest are mostly inferred from how the ranks ended.
  - cause: python-exception
    class: code
    title: raised an exception
    advice: Fix the error at the line shown. `clusterconsole logs --rank N` has the whole traceback.
  # Mistakes that are known by their words, wherever they are raised.
  - cause: python-exception
    advice: >-
      Some parameters got no gradient. Freeze those that the loss does not use, or pass find_unused_parameters=True.
      TORCH_DISTRIBUTED_DEBUG=DETAIL names them.
    match: ['Expected to have finished reduction in the prior iteration']
  - cause: python-exception
    advice: Checkpoint activations with use_reentrant=False, and run each backward once; or pass static_graph=True to DDP.
    match: ['Expected to mark a variable ready only once']
  - cause: python-exception
    advice: The wrapper hides the model's own attributes. Reach them through `.module`.
    match: ['^AttributeError: .\w*(DataParallel|DeepSpeedEngine). object has no attribute']
  - cause: python-exception
    advice: Move the model and every input to this rank's own device, and load without device_map="auto".
    match: ['Expected all tensors to be on the same device', 'Tensors must be CUDA and dense', 'No backend type associated with device']
  - cause: python-exception
    advice: Start the workers with the `spawn` method, or keep CUDA untouched until they have forked.
    match: ['Cannot re-initialize CUDA in forked subprocess']
  - cause: python-exception
    advice: Call init_process_group once, on every rank, before anything that communicates.
    match: ['Default process group has not been initialized', 'initialize the default process group twice']
  - cause: python-exception
    advice: >-
      Replace the in-place operation that torch.autograd.set_detect_anomaly(True) finds. With two forward passes under
      DDP, pass broadcast_buffers=False.
    match: ['modified by an inplace operation']
  - cause: python-exception
    advice: Make the shapes or types agree at the line shown. If only some batches fail, look at padding and truncation.
    match:
      - 'shapes cannot be multiplied'
      - 'must match the size of tensor'
      - 'stack expects each tensor to be equal size'
      - 'is invalid for input of size'
      - 'expected scalar type \w+ but found'
      - '(must|to) have the same dtype'
  - cause: python-exception
    confidence: probable
    advice: The checkpoint is of another model or layout. Load it with the configuration and the parallel sizes that saved it.
    match: ['in loading state_dict for', 'Missing key in checkpoint state_dict', 'adjustment of ZeRO.s optimizer state partitioning']
  - cause: python-exception
    confidence: probable
    advice: PyTorch 2.6 loads only weights by default. If you trust the file, pass weights_only=False, or upgrade the caller.
    match: ['Weights only load failed']
  - cause: python-exception
    confidence: probable
    advice: A data file is damaged. Log the path in the data set, and remove or skip that sample.
    match: ['image file is truncated', 'cannot identify image file', 'broken data stream', 'moov atom not found']
  - cause: python-exception
    confidence: probable
    advice: A long sample was cut inside an image. Raise the length limit (cutoff_len, max_length), or shrink the images.
    match: ['features and \w+ tokens do not match']
  - cause: python-exception
    confidence: probable
    advice: >-
      Unless it is a slip in the line shown, the code was written for another version of this package. Install the versions
      that the project pins, the same on every node.
    match: ['^AttributeError: module \S+ has no attribute', 'got an unexpected keyword argument']
  # Families that the code alone does not decide.
  - cause: python-exception
    confidence: probable
    advice: >-
      The system refused a call or did not answer, so the code may be right. Check the file, server or process that the
      line uses, and run it again.
    match: ['^[\w.]*(OS|IO|Connection\w*|BrokenPipe|Timeout|EOF|Rpc)Error\b', '^socket\.\w+', 'DataLoader timed out']
  - cause: python-exception
    confidence: probable
    passing: true
    advice: >-
      A worker died without a Python error, most often for lack of host RAM or /dev/shm. Use fewer workers;
      num_workers=0 shows an error that they hide.
    match: ['DataLoader worker .*(exited unexpectedly|is killed by signal)']
  - cause: python-exception
    confidence: probable
    passing: true
    advice: >-
      A GPU library failed, perhaps from an earlier fault. Run with CUDA_LAUNCH_BLOCKING=1, and check for a full GPU, for
      libraries built for another CUDA, and for an Xid in the node's kernel log.
    match: ['\b(CUDA|HIP|cuDNN|cuFFT|cusolver|NPU function|ACL|Triton) error', '\bCU[A-Z]+_STATUS_', 'ACL stream synchronize failed']

  - cause: rank-stalled
    class: code
    confidence: probable
    title: stalled while the others waited for it
    advice: >-
      Look at data loading, checkpoints and work that only this rank does. Do long work such as tokenising before the
      job, or raise the process group's time-out.

  - cause: early-exit
    class: code
    confidence: probable
    title: finished while the others still needed it
    advice: Give every rank the same number of steps, let all ranks decide together when to stop, and end with a barrier.

  - cause: node-lost
    class: hardware
    blame: always
    title: was lost
    advice: Exclude the node and resume from a checkpoint. Its console or system log may say why it went down.
  # The node that says this is not the one that went down.
  - cause: node-lost
    confidence: probable
    blame: never
    title: was told that a node had been lost
    fatal: true
    match:
      - 'DUE TO NODE FAILURE'
      - 'srun: error: Node failure on'
      - '(ORTE|PRTE) has lost communication with a remote daemon'
      - 'NodeDiedError'
      - 'lost due to node failure'
      - 'marked dead because the detector has missed too many heartbeats'
      - "(actor is dead because its node has|task.s local raylet) died"
