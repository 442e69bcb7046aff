# Argument: a repository. Afterwards, git can find nothing in the image that came after its HEAD.
#
# Deleting refs and pruning would depend on knowing every place that keeps an object alive. So each
# repository is made anew from what HEAD reaches, and the old one is removed whole.
set -euo pipefail
export GIT_NO_REPLACE_OBJECTS=1
scratch=$(mktemp -d)

rebuild() (
    cd "$1"
    git ls-files -sz | while IFS= read -r -d '' entry; do
        if [[ $entry = 160000* && -e ${entry#*$'\t'}/.git ]]; then rebuild "${entry#*$'\t'}"; fi
    done
    head=$(git rev-parse HEAD)
    old=$(cd "$(git rev-parse --git-common-dir)" && pwd -P)
    echo "$head" >>"$scratch/heads"
    printf '%s\n' "$old" >>"$scratch/old"
    git count-objects -v | sed -n 's/^alternate: //p' >>"$scratch/old"

    new=$(mktemp -d -p "$scratch")/.git
    git init -q --template= "${new%/.git}"
    # Builds take their version from the tags of earlier commits.
    tags=$(git for-each-ref --merged HEAD --format='create %(refname) %(objectname)' refs/tags)
    { echo "$head"; [ -z "$tags" ] || cut -d' ' -f3 <<<"$tags"; } |
        git pack-objects -q --revs "$new/objects/pack/pack" >/dev/null
    if [ -f "$old/shallow" ]; then
        git rev-list HEAD | { grep -Fxf "$old/shallow" || true; } >"$new/shallow"
    fi
    if [ -f "$old/info/exclude" ]; then mkdir -p "$new/info" && cp "$old/info/exclude" "$new/info"; fi
    for key in core.filemode core.autocrlf user.name user.email; do
        if value=$(git config --local "$key"); then git --git-dir="$new" config "$key" "$value"; fi
    done
    rm -rf .git
    mv "$new" .git
    [ -z "$tags" ] || git update-ref --stdin <<<"$tags"
    git -c core.logAllRefUpdates=false update-ref HEAD "$head"
    git reset -q
    chown -R --reference=. .git
    echo "$(pwd -P)/.git" >>"$scratch/new"
)

# Removes a folder, unless that would take the repository with it.
remove() { case "$top/" in "${1%/}"/*) ;; *) rm -rf -- "$1" ;; esac; }

top=$(cd "$1" && pwd -P)
git -C "$top" worktree list --porcelain | sed -n 's/^worktree //p' >"$scratch/trees"
rebuild "$top"

# Other clones, such as a remote on this disk, with their files.
find / -xdev -name objects -type d -prune >"$scratch/found" 2>/dev/null || true
while IFS= read -r objects; do
    other=${objects%/objects}
    if [ ! -f "$other/HEAD" ] || grep -qFx -- "$other" "$scratch/new"; then continue; fi
    # One that cannot be read has borrowed its objects from the old repository.
    known=$(git --git-dir="$other" cat-file --batch-check <"$scratch/heads" 2>&1 || true)
    if grep -q ' commit ' <<<"$known" || [ -s "$objects/info/alternates" ]; then
        remove "$other"
        remove "${other%/.git}"
    fi
done <"$scratch/found"
cat "$scratch/old" "$scratch/trees" | while IFS= read -r folder; do
    grep -qFx -e "$folder" -e "${folder%/objects}" "$scratch/new" || remove "$folder"
done
rm -rf "$scratch"
