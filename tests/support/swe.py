"""A repository with a bug and its later fix, in an image, as SWE-bench's instances have."""

import subprocess
from pathlib import Path

import fumehood
from support.common import need

FIX = "the-fix-8c1f"
PATCH = f"--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-broken\n+{FIX}\n"
# Every way to keep the fix: a branch, packed refs, a tag, the reflog, the stash, a note, a replace
# ref, a remote, an alternate, another work tree, a submodule, and objects that nothing reaches.
_HISTORY = f"""
git config --global user.name Test; git config --global user.email test@example.test
git config --global protocol.file.allow always
git init -q /srv/library; cd /srv/library; echo old >code; git add .; git commit -qm library
git init -q /srv/upstream; cd /srv/upstream; git submodule -q add /srv/library library
export GIT_AUTHOR_DATE='2020-01-01 00:00 Z' GIT_COMMITTER_DATE='2020-01-01 00:00 Z'
git commit -qm library; git tag -am early v1; echo broken >answer; git add .; git commit -qm base
git rev-parse HEAD >/base
echo {FIX} >answer; echo 'grep -q {FIX} answer' >check; git add .; git commit -qm fix; git tag v2
cd /srv/library; echo {FIX} >code; git commit -qam later; cd /srv/upstream; git gc -q
git clone -q --shared --recurse-submodules /srv/upstream $REPOSITORY; cd $REPOSITORY
echo {FIX}-stash >answer; git stash -q; git notes add -m {FIX} HEAD~; git pack-refs --all
git replace -f $(echo loose | git hash-object -w --stdin) $(echo {FIX} | git hash-object -w --stdin)
git worktree add -q --detach /srv/tree; git branch later; git reset -q --hard $(cat /base)
"""
# Prints all that git or a search of the files can find.
SEARCH = """
for objects in $(find / -xdev -name objects -type d); do
    git --git-dir=${objects%/*} cat-file --batch-all-objects --batch 2>/dev/null
done | grep -a the-fix
grep -rs the-fix /srv /tmp /app /testbed
"""


def image_with_history(hood, context: Path, repository: str) -> tuple[str, str]:
    """Returns the image's id and the base commit. It has the host's git, with its libraries."""
    git = need("/usr/bin/git")
    helpers = ["git-submodule", "git-sh-setup", "git-sh-i18n", "git-sh-i18n--envsubst"]
    linked = subprocess.run(["ldd", git], capture_output=True, text=True, check=True).stdout
    (context / "git").mkdir(parents=True)
    for it in linked.split():
        if it.startswith("/"):
            (context / "git" / Path(it).name).write_bytes(Path(it).read_bytes())
    (context / "core").mkdir()
    for source in (git, *(f"/usr/lib/git-core/{it}" for it in helpers)):
        (copy := context / "core" / Path(source).name).write_bytes(Path(source).read_bytes())
        copy.chmod(0o755)
    (context / "history").write_text(_HISTORY)
    text = f"""FROM debian:12
        COPY git /usr/lib/for-git
        COPY core /usr/lib/git-core
        COPY history /
        RUN cd /usr/lib/git-core && ln -s $PWD/git /usr/bin && ln -s git git-upload-pack \\
            && cp -n /usr/lib/for-git/* $(dirname $(ldd /bin/sh | grep -o '/.*libc.so.6')); \\
            REPOSITORY={repository} bash -e /history && rm /history
    """
    image = hood.build_image(context, dockerfile_text=text, network="none")
    base = hood.run(["cat", "/base"], fumehood.Policy(image=image.id, mode="image"))
    return image.id, base.stdout.decode().strip()
