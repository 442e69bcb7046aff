//! The rules that the guard gets at launch, and its denials.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// All paths are absolute, and free of symlinks as far as they exist.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardRules {
    /// Absent if the workspace is not a folder of the host's.
    pub workspace: Option<OsString>,
    /// The top of the work tree, if the workspace is a folder further down in one.
    pub enclosing_tree: Option<OsString>,
    /// The writable mounts whose changes reach the host, at once or by a commit.
    pub writable: Vec<OsString>,
    /// The private folders, with `true`, and what is mounted from elsewhere below them.
    pub private: Vec<(OsString, bool)>,
    pub mounts: Vec<Relocation>,
    /// The rules know these by their paths, so no folder that holds one can be renamed.
    pub pinned: Vec<OsString>,
    /// Single paths, each with all that it holds.
    pub paths: Vec<(OsString, Rule)>,
    pub deny: Vec<Glob>,
    pub protect: Vec<Glob>,
    /// The paths that a grant names, and whether for writing. They override the guard's defaults.
    pub named: Vec<(OsString, bool)>,
    /// The programs and hook folders that the user's global git config names by a relative path.
    pub git_programs: Vec<OsString>,
    /// The caller's home on the host.
    pub home: OsString,
    /// The daemon's folder for what the guard remembers between sandboxes.
    pub records: OsString,
}

/// A path of the host's that is mounted at another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relocation {
    pub source: OsString,
    pub target: OsString,
    /// The path by which the guard judges it: `target`, unless the sandbox sees it elsewhere too.
    pub primary: OsString,
}

/// One interpretation of an entry of `files.deny` or `files.protect`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Glob {
    /// The key and the entry, as the policy has them.
    pub rule: String,
    /// All before the first wildcard.
    pub base: OsString,
    /// The rest, in the syntax of the `globset` crate.
    pub rest: Option<String>,
    pub exempts: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub reason: GuardReason,
    /// Whether reading is refused too.
    pub hides: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GuardReason {
    /// The policy's own `deny` or `protect`, with its text.
    Policy(String),
    Secret,
    ToolchainCredentials,
    GitCredentials,
    Autorun,
    Git,
    /// A key of git's config that is not known to be inert.
    GitKey(String),
    PolicyFile,
    Installation,
    Daemon,
    /// A folder that holds a mount.
    Pinned,
}

impl GuardReason {
    /// Whether a grant that names the path, or an exemption in the policy, lifts it.
    pub fn is_default(&self) -> bool {
        !matches!(self, Self::Policy(_) | Self::Installation | Self::Daemon | Self::Pinned)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub reason: GuardReason,
    /// The file or folder that a grant would have to name.
    pub path: OsString,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// The call fails, or what it wrote is dropped.
    Refused,
    /// The file is read as empty.
    Blanked,
    /// The file is read without its credentials or its uncommitted edits.
    Redacted,
    /// Git checked out content that the host does not get. It is in this file; `None` is a removal.
    Held(Option<OsString>),
}

impl GuardRules {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
