theme: light
keys:
  job.stop: ctrl+k
exclusions: /shared/team/exclusions.yaml
profile: nd96isr_h100_v5
log_limit_mib: 512
nodes:
  gpu[01-04]:
    python: /opt/python/bin/python3
    wrapper: docker exec -i trainer
