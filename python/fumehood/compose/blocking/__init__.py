"""The blocking calls, which scripts/generate derives from the asyncio ones."""
