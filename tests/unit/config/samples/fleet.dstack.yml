# Équipe vision
type: fleet
name: vision
nodes: 0..4
blocks: auto
backends: [local, aws]
regions: ["us-east-1"]
idle_duration: 30m
max_price: 12.5
resources:
  gpu: 24GB..:1..8
  disk: 500GB..
