"""Finds twins: small edits that change what a test expects, so that a right solution fails it."""
