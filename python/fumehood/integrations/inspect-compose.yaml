# What Inspect's Docker provider gives a task that has no Dockerfile or compose file.
services:
  default:
    image: python:3.12-bookworm
    command: tail -f /dev/null
    network_mode: none
