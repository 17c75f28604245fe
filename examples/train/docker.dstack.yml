type: task
name: train-in-docker
image: python:3.12-slim
files:
  - train.py
  - requirements.txt
env:
  - CHECKPOINTS=/tmp/moorage-checkpoints
commands:
  - pip install --quiet -r requirements.txt
  - python train.py ${{ run.args }}
volumes:
  - /tmp/moorage-checkpoints:/tmp/moorage-checkpoints
