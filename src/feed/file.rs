//! Reads a file, or a pipe in a way that can be cancelled.
//!
//! A cancelled load that stayed blocked on a pipe would take the next load's first records.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::command::Filter;
use crate::threads::Cancel;

const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct InputFile {
    file: File,
    may_block: bool,
    /// The command that `file` is the output of.
    filter: Option<Filter>,
}

impl InputFile {
    /// Without a command, this does not wait for a pipe's writer.
    pub fn open(path: &Path, command: Option<&str>, cancel: &Cancel) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let Some(command) = command else {
            return Ok(Self { may_block: !file.metadata()?.is_file(), file, filter: None });
        };
        // To the command, a pipe that has no writer yet would look like an empty file.
        wait_until_readable(&file, cancel)?;
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        let (filter, output) = Filter::start(command, file)?;
        Ok(Self { file: output, may_block: true, filter: Some(filter) })
    }

    /// Appends `count` bytes, or fewer at the end of the file, and returns how many.
    pub fn read(&mut self, count: usize, text: &mut Vec<u8>, cancel: &Cancel) -> io::Result<usize> {
        let read = if self.may_block {
            Waiting { file: &self.file, cancel }.take(count as u64).read_to_end(text)?
        } else {
            (&self.file).take(count as u64).read_to_end(text)?
        };
        // Before the last lines are parsed, since a command that died may have cut one short.
        if let Some(filter) = self.filter.as_mut().filter(|_| read < count) {
            filter.finish(cancel)?;
        }
        Ok(read)
    }
}

fn wait_until_readable(file: &File, cancel: &Cancel) -> io::Result<()> {
    loop {
        let mut events = [PollFd::new(file, PollFlags::IN)];
        let ready = rustix::io::retry_on_intr(|| poll(&mut events, Some(&PATIENCE)))?;
        cancel.check().map_err(io::Error::other)?;
        if ready > 0 {
            return Ok(());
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
            wait_until_readable(self.file, self.cancel)?;
            match self.file.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }
}
