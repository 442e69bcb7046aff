"""Tells when a service that has no health check has finished starting."""

from collections.abc import Sequence

_IDLE = ("sleep infinity", "tail -f /dev/null")

# Ends once no other process has been runnable, or has used a core, at three looks in a row.
SCRIPT = """\
quiet=0
while [ $quiet -lt 2 ]; do
    last=$now now=
    for file in /proc/[0-9]*/stat; do
        case $file in /proc/1/* | /proc/$$/*) continue ;; esac
        read -r line <"$file" || continue
        set -- ${line##*) }
        case $1 in R | D) last=busy ;; esac
        now="$now $file ${12} ${13}"
    done 2>/dev/null
    if [ "$now" = "$last" ]; then quiet=$((quiet + 1)); else quiet=0; fi
    sleep 0.2 || exit
done
"""


def does_nothing(argv: Sequence[str]) -> bool:
    """Most tasks' commands only keep their container open."""
    is_script = len(argv) == 3 and argv[0].endswith("sh") and argv[1] == "-c"
    return " ".join(argv[2:] if is_script else argv) in _IDLE
