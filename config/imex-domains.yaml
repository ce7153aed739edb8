# Two teams on one node, each with an IMEX channel of its own.
# On gb200: gpu=4 imex-team-a=16 imex-team-b=16
version: v1
imex:
  domains:
  - {name: imex-team-a, channel: 1, replicas: 16}
  - {name: imex-team-b, channel: 2, replicas: 16}
