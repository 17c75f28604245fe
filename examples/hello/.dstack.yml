type: task
name: hello
commands:
  - echo "Hello from $DSTACK_RUN_NAME, on $(uname -sm)"
