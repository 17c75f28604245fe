type: task
name: train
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
