"""The parts of scripts/compare-tasks."""
