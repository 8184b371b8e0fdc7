version: 1
signatures:
  - cause: licence-expired
    class: config
    title: could not get a licence
    advice: Renew it at the licence server.
    match: ['Licence checkout failed \(code \d+\)']
    unless: ['will retry']
  - cause: gpu-lost
    match: ['accelerator \d+ went away']
harmless:
  - 'optional plugin: No module named'
