# Nodes and GPUs that clusterconsole keeps out of launches. It rewrites this file, and drops comments.
format: 1
exclusions:
- node: gpu07
  reason: 'gpu_xid: Xid 79'
  by: ann
  at: '2026-03-01T14:00:00Z'
  automatic: true
- node: gpu12
  gpu: 3
  gpu_uuid: GPU-5d1e
  reason: ECC, ticket 4711
  by: bo
  at: '2026-03-01T15:00:00Z'
  expires: '2100-01-01T00:00:00Z'
