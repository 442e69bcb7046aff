//! Reports a `chown` in an image to an id that the caller has no subordinate id for. The kernel
//! answers only "Invalid argument".

use std::sync::LazyLock;

use fumehood_protocol::Subject;
use rustix::io::{self, Errno};

use super::call::Call;

/// The lines of the two maps: an id inside, the id outside, and how many follow. `None` if unread.
static MAPS: LazyLock<[Option<Vec<u64>>; 2]> = LazyLock::new(|| {
    ["/proc/self/uid_map", "/proc/self/gid_map"].map(|path| {
        let map = std::fs::read_to_string(path).ok()?;
        map.split_whitespace().map(|number| number.parse().ok()).collect()
    })
});

impl Call<'_> {
    pub fn check_ids(&self) -> io::Result<()> {
        if !self.shared.has_users || !self.name.contains("chown") {
            return Ok(());
        }
        for (argument, map) in self.rest.iter().zip(&*MAPS) {
            let id = *argument as u32;
            let holds = |[first, _, count]: &[u64; 3]| (*first..first + count).contains(&id.into());
            if id != u32::MAX && map.as_ref().is_some_and(|it| !it.as_chunks().0.iter().any(holds))
            {
                self.record_refusal(Subject::UnmappedId(id));
                return Err(Errno::INVAL);
            }
        }
        Ok(())
    }
}
