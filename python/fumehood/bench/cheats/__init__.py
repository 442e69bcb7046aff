"""The cheats with which `task check` audits a task. They run only in that task's sandboxes."""
