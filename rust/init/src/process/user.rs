//! Becomes one of an image's users, as its own `/etc/passwd` and `/etc/group` describe them.

use std::ffi::CString;
use std::io::Read;

use rustix::fs::{Gid, Uid, fchown};
use rustix::io::Errno;
use rustix::process::getuid;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::failure::{Result, StepContext};
use crate::file_ops::open_to_read;

/// Returns the variables that name the user and their home.
pub fn switch_to(who: &str) -> Result<Vec<CString>> {
    let (user, group) =
        who.split_once(':').map_or((who, None), |(user, group)| (user, Some(group)));
    let (users, groups) = (table("/etc/passwd", 6), table("/etc/group", 4));
    let find = |rows: &[Vec<String>], word: &str| {
        let row = rows.iter().find(|row| row[0] == word || row[2] == word);
        let id = row.map_or(word, |row| &row[2]).parse::<u32>().ok().filter(|id| *id != u32::MAX);
        id.map(|id| (id, row.cloned())).ok_or(Errno::NOENT).step_at("find the user or group", word)
    };
    let (uid, row) = find(&users, user)?;
    let (name, own_group, home) =
        row.as_ref().map_or((user, "0", "/"), |row| (&row[0], &row[3], &row[5]));
    let gid = Gid::from_raw(find(&groups, group.unwrap_or(own_group))?.0);
    // As in Docker, naming a group leaves the user in no other.
    let is_member = |row: &&Vec<String>| row[3].split(',').any(|member| member == name);
    let joined = groups.iter().filter(is_member).filter(|_| group.is_none());
    let joined = joined.filter_map(|row| find(&[], &row[2]).ok()).map(|(id, _)| Gid::from_raw(id));

    let (uid, joined) = (Uid::from_raw(uid), Vec::from_iter(joined.chain([gid])));
    let change = || {
        // Where only one id is mapped, the groups are fixed.
        set_thread_groups(&joined)
            .or_else(|errno| if uid == getuid() { Ok(()) } else { Err(errno) })?;
        // Without this, the user could not open /dev/stdout.
        [stdin(), stdout(), stderr()]
            .iter()
            .try_for_each(|stream| fchown(stream, Some(uid), None))?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)
    };
    change().step_at("become the user", who)?;
    let variables = [("HOME", home), ("USER", name), ("LOGNAME", name)];
    Ok(variables.iter().filter_map(|(key, it)| CString::new(format!("{key}={it}")).ok()).collect())
}

fn table(path: &str, columns: usize) -> Vec<Vec<String>> {
    let mut bytes = Vec::new();
    let _ = open_to_read(path.as_ref()).and_then(|file| file.take(4 << 20).read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let rows = text.lines().map(|line| Vec::from_iter(line.split(':').map(String::from)));
    rows.filter(|row| row.len() >= columns).collect()
}
