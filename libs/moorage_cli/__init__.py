"""The `moorage` command: a thin skin on the SDK.

Every command is declared at each start, so the modules under `commands` import only typer at the
top. gRPC, pydantic and rich are imported by the commands that use them.
"""
