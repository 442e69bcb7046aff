"""Reads Dockerfiles and build contexts. The client runs the steps that they describe."""
