//! Ends a syscall with an `O_PATH` descriptor, which seccomp cannot hand over.
//!
//! The broker gives the caller a socket, with the descriptor waiting in it. The tracer has the
//! caller receive from that socket and close it, and then puts its registers back.

use fumehood_sys::process::{read_memory, write_memory};
use fumehood_sys::ptrace::{self, SyscallState};

use super::ignored_signals::SYSCALL_STOP;

/// A `struct msghdr`, and a control message with one descriptor, in 64-bit words.
const HEADER_WORDS: usize = 7;
const CONTROL_WORDS: usize = 3;
const SIZE: usize = 8 * (HEADER_WORDS + CONTROL_WORDS);

#[derive(Clone, Copy)]
pub struct Parcel {
    /// The socket's number in the caller.
    pub socket: u32,
    pub close_on_exec: bool,
}

pub struct Delivery {
    parcel: Parcel,
    /// The syscall to end, and the signal mask and the memory that are borrowed meanwhile.
    original: SyscallState,
    mask: u64,
    memory: [u8; SIZE],
    /// Each of the two syscalls stops at its entry and at its exit.
    stops: u8,
}

impl Delivery {
    /// For the stop at which the thread leaves its syscall. It must go on to its next syscall.
    pub fn begin(thread: u32, parcel: Parcel) -> Option<Self> {
        let original = ptrace::syscall(thread)?;
        let (at, mut memory) = (original.below_stack(SIZE), [0; SIZE]);
        read_memory(thread, at, &mut memory).ok().filter(|count| *count == SIZE)?;
        let control = at + 8 * HEADER_WORDS as u64;
        let words = [0, 0, 0, 0, control, 8 * CONTROL_WORDS as u64, 0, 0, 0, 0];
        write_memory(thread, at, &words.map(u64::to_ne_bytes).concat()).ok()?;
        // A signal's handler would find the borrowed registers.
        let mask = ptrace::replace_signal_mask(thread, u64::MAX).ok()?;
        let flags =
            libc::MSG_DONTWAIT | if parcel.close_on_exec { libc::MSG_CMSG_CLOEXEC } else { 0 };
        let args = [parcel.socket.into(), at, flags as u64, 0, 0, 0];
        ptrace::inject(thread, original, libc::SYS_recvmsg, args).ok()?;
        Some(Self { parcel, original, mask, memory, stops: 0 })
    }

    /// For each later stop. Gives itself back until the syscall has its result.
    pub fn advance(mut self, thread: u32, signal: i32) -> Option<Self> {
        self.stops += u8::from(signal == SYSCALL_STOP);
        if signal != SYSCALL_STOP || self.stops % 2 == 1 {
            return Some(self);
        }
        if self.stops == 2 {
            let args = [self.parcel.socket.into(), 0, 0, 0, 0, 0];
            return ptrace::inject(thread, self.original, libc::SYS_close, args)
                .ok()
                .map(|()| self);
        }
        let (at, mut message) = (self.original.below_stack(SIZE), [0; SIZE]);
        read_memory(thread, at, &mut message).ok()?;
        let words = message.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it));
        let result = match Vec::from_iter(words)[HEADER_WORDS..] {
            [length, _, number] if length > 0 => i64::from(number as u32),
            _ => -i64::from(libc::EMFILE),
        };
        // These fail if the thread has been killed meanwhile.
        write_memory(thread, at, &self.memory).ok()?;
        ptrace::replace_signal_mask(thread, self.mask).ok()?;
        ptrace::set_syscall(thread, SyscallState { result, ..self.original }).ok()?;
        None
    }
}
