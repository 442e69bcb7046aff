# Arguments: a repository, and the commit from which the work starts.
set -eu
git config --global --add safe.directory '*'
cd "$1"
base=$(git rev-parse --verify "$2^{commit}")
# SWE-bench's images commit their own set-up on top of it.
case "$(git log -1 --format='%H %P %s')" in
"$base "* | *" $base SWE-bench") ;;
*)
    git reset -q --hard "$base"
    git submodule -q update --no-fetch --recursive
    find . -name '*.py[co]' -type f | git check-ignore --stdin | while IFS= read -r compiled; do
        rm -f -- "$compiled"
    done
    ;;
esac
