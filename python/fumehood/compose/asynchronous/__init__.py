"""The asyncio calls. scripts/generate derives the blocking ones from them."""
