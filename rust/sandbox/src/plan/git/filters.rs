//! Finds the filters whose failure git would pass over, and store the plain text instead.
//!
//! Inside, a filter can fail for reasons that the host does not have: its program, a module or a
//! key is not granted. So each one that can run on the host becomes `required`.

use std::collections::BTreeMap;
use std::path::Path;

use fumehood_guard::git::config::{Header, Setting, expand};

use super::selection::FILTERS;
use crate::Spec;

/// The policy's `PATH` may lack folders that the host's git has.
const USUAL_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

/// The headers of the filters that can run on the host, and do not say whether they are required.
pub fn optional<'a>(settings: impl Iterator<Item = &'a Setting>, spec: &Spec) -> Vec<&'a Header> {
    let mut by_name = BTreeMap::<_, BTreeMap<&str, &Setting>>::new();
    for setting in settings.filter(|it| it.is("filter.*.*")) {
        by_name.entry(&setting.header.subsection).or_default().insert(&setting.name, setting);
    }
    let undecided = by_name.into_values().filter(|keys| !keys.contains_key("required"));
    let headers = undecided.filter_map(|keys| {
        let commands = Vec::from_iter(keys.into_values().filter(|it| it.is_any(FILTERS)));
        let first = commands.first()?;
        commands.iter().all(|it| can_run(it.text(), spec)).then_some(&*first.header)
    });
    headers.collect()
}

/// Whether the host has the program with which a command begins. Errs towards yes.
fn can_run(command: &[u8], spec: &Spec) -> bool {
    let Some(word) = command.split(u8::is_ascii_whitespace).find(|it| !it.is_empty()) else {
        return false;
    };
    let is_plain = word.iter().all(|it| it.is_ascii_alphanumeric() || b"/~._-+".contains(it));
    let builtins = "cd . exec eval command if for while case set export source".split(' ');
    let program = expand(word, "".as_ref(), &spec.home);
    if !is_plain || builtins.map(str::as_bytes).any(|it| it == word) {
        return true;
    }
    if word.contains(&b'/') {
        return program.is_relative() || program.exists();
    }
    let folders = std::env::split_paths(&spec.search_path);
    folders.chain(USUAL_PATH.map(|it| Path::new(it).into())).any(|it| it.join(&program).exists())
}
