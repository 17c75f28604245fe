type: service
name: chat
image: vllm/vllm-openai:latest
env:
  - MODEL=org/modèle
  - HF_TOKEN
commands:
  - vllm serve $MODEL
port: 8000
model: org/model
auth: false
replicas: 1..4
scaling:
  metric: rps
  target: 10
probes:
  - type: http
    url: /health
    interval: 30s
