# Entraînement du modèle
type: task
name: train-small
python: 3.10
env:
  LR: 1e-4
  SEED: 007
  CITY: "São Paulo"
  SINCE: 2024-03-01
commands:
  - pip install -r requirements.txt
  - |
    echo "café"
    python train.py
resources:
  gpu: H100:80GB:2
  memory: 64GB..
max_duration: 6h
max_price: 2.5
spot_policy: auto
privileged: false
