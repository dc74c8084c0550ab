//! Reads a file, or a pipe in a way that can be cancelled.
//!
//! A cancelled load that stayed blocked on a pipe would take the next load's first records.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use crate::threads::Cancel;

const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct InputFile {
    file: File,
    may_block: bool,
}

impl InputFile {
    /// Does not wait for a pipe's writer.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        Ok(Self { may_block: !file.metadata()?.is_file(), file })
    }

    /// Appends `count` bytes, or fewer at the end of the file, and returns how many.
    pub fn read(&self, count: usize, text: &mut Vec<u8>, cancel: &Cancel) -> io::Result<usize> {
        if self.may_block {
            Waiting { file: &self.file, cancel }.take(count as u64).read_to_end(text)
        } else {
            (&self.file).take(count as u64).read_to_end(text)
        }
    }
}

struct Waiting<'a> {
    file: &'a File,
    cancel: &'a Cancel,
}

impl Read for Waiting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let is_ready = poll(&mut [PollFd::new(self.file, PollFlags::IN)], Some(&PATIENCE))? > 0;
            self.cancel.check().map_err(io::Error::other)?;
            if is_ready {
                match self.file.read(buffer) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    outcome => return outcome,
                }
            }
        }
    }
}
