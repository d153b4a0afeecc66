# Several organisations with GPUs. Replace the names, the host and the capacities with your own.
api_version: 3
name: fedlens
description: fedlens across organisations

participants:
  # The server's name must be the host name at which every site reaches it.
  - {name: flare.example.org, type: server, org: coordinator, fed_learn_port: 8002}

  # A site does not start if it declares more GPUs or memory than it has.
  - {name: hospital-a, type: client, org: hospital_a, capacity: {num_of_gpus: 1, mem_per_gpu_in_GiB: 16}}
  - {name: hospital-b, type: client, org: hospital_b, capacity: {num_of_gpus: 2, mem_per_gpu_in_GiB: 16}}
  - {name: hospital-c, type: client, org: hospital_c, capacity: {num_of_gpus: 1, mem_per_gpu_in_GiB: 8}}

  - {name: admin@example.org, type: admin, org: coordinator, role: project_admin}
  - {name: lead@example.org, type: admin, org: coordinator, role: lead}

builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
  - path: nvflare.lighter.impl.static_file.StaticFileBuilder
  - path: nvflare.lighter.impl.cert.CertBuilder
  - path: nvflare.lighter.impl.signature.SignatureBuilder
