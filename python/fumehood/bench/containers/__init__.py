"""Tasks in other benchmarks' formats, which bring their own images and graders."""
