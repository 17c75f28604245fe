"""The clients.

All logic is written once, as coroutines over a `Transport`. AsyncClient awaits them. Client gives
them a transport that blocks and never suspends, and so runs them with no event loop.
"""
