//! A user's shell command, as a filter between a file and its parser.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::runtime::{Cancel, Process};

/// How much of the end of its stderr a failure quotes.
const QUOTED_BYTES: u64 = 2000;
/// A command may complain of every line, so its stderr is emptied at this size.
const STDERR_BYTES: u64 = 1 << 20;

pub enum Stdin {
    File(File),
    Stream(Box<dyn Read + Send>),
}

pub struct Filter {
    child: Child,
    /// A file, since a pipe that nobody reads would fill up and stop the command.
    stderr: File,
    /// The end of what has been taken out of it.
    said: Vec<u8>,
    /// What went wrong in reading a stream. To the command, that looks like its end.
    failure: Receiver<io::Error>,
    process: Process,
    command: String,
}

impl Filter {
    /// Starts the command on `input`, and returns its output.
    pub fn start(command: &str, input: Stdin) -> io::Result<(Self, File)> {
        let (report, failure) = mpsc::channel();
        let input = match input {
            Stdin::File(file) => Stdio::from(file),
            Stdin::Stream(mut bytes) => {
                let (reader, mut writer) = io::pipe()?;
                thread::Builder::new().spawn(move || match io::copy(&mut bytes, &mut writer) {
                    // A command need not read all of its input.
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                        _ = report.send(error)
                    }
                    _ => {}
                })?;
                reader.into()
            }
        };
        let (stderr, (output, writer)) = (tempfile::tempfile()?, io::pipe()?);
        // Or the command would go on writing at its old offset after a trim.
        fcntl_setfl(&stderr, OFlags::APPEND)?;
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", command]).process_group(0);
        shell.stdin(input).stdout(Stdio::from(writer)).stderr(stderr.try_clone()?);
        let failed = |error| io::Error::other(format!("cannot run bash for the command: {error}"));
        let child = shell.spawn().map_err(failed)?;
        let (said, process, command) = (Vec::new(), Process::current(), command.into());
        Ok((Self { child, stderr, said, failure, process, command }, OwnedFd::from(output).into()))
    }

    pub fn trim_stderr(&mut self) -> io::Result<()> {
        if self.stderr.metadata()?.len() > STDERR_BYTES {
            self.keep_end_of_stderr()?;
            self.stderr.set_len(0)?;
        }
        Ok(())
    }

    fn keep_end_of_stderr(&mut self) -> io::Result<()> {
        let len = self.stderr.metadata()?.len();
        let mut end = vec![0; len.min(QUOTED_BYTES) as usize];
        self.stderr.read_exact_at(&mut end, len.saturating_sub(QUOTED_BYTES))?;
        self.said.extend(end);
        self.said.drain(..self.said.len().saturating_sub(QUOTED_BYTES as usize));
        Ok(())
    }

    /// Waits for a command whose output has ended, and fails unless it succeeded.
    pub fn finish(&mut self, cancel: &Cancel) -> io::Result<()> {
        let status = loop {
            cancel.check()?;
            match self.child.try_wait()? {
                Some(status) => break status,
                None => thread::sleep(Duration::from_millis(1)),
            }
        };
        if let Ok(error) = self.failure.try_recv() {
            return Err(error);
        }
        if status.success() {
            return Ok(());
        }
        self.keep_end_of_stderr()?;
        // On a syntax error bash quotes the line, which may hold a password.
        let hide = |said: String, line| said.replace(&format!("`{line}'"), "...");
        let said =
            self.command.lines().fold(String::from_utf8_lossy(&self.said).into_owned(), hide);
        let message = format!("the pipe command failed ({status}); its stderr: {:?}", said.trim());
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        if self.process.is_current() && matches!(self.child.try_wait(), Ok(None)) {
            // The shell leads a group of its own, so this ends its whole pipeline.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
