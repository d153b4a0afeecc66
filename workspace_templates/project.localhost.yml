# A whole federation on one machine, with mutual TLS. A server called localhost listens on loopback only.
api_version: 3
name: fedlens
description: fedlens on one machine

participants:
  - {name: localhost, type: server, org: coordinator, fed_learn_port: 8002}
  - {name: site-1, type: client, org: first}
  - {name: site-2, type: client, org: second}
  - {name: site-3, type: client, org: third}
  - {name: admin@example.org, type: admin, org: coordinator, role: project_admin}

builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
  - path: nvflare.lighter.impl.static_file.StaticFileBuilder
  - path: nvflare.lighter.impl.cert.CertBuilder
  - path: nvflare.lighter.impl.signature.SignatureBuilder
