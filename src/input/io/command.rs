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

/// How much of the end of stderr an error message quotes.
const QUOTED_BYTES: u64 = 2000;
/// A command may warn about every line, so its stderr is truncated at this size.
const STDERR_BYTES: u64 = 1 << 20;

pub enum Stdin {
    File(File),
    Stream(Box<dyn Read + Send>),
}

pub struct PipeCommand {
    child: Child,
    /// A file, since a pipe that nobody reads would fill up and stop the command.
    stderr: File,
    /// The last bytes of stderr, kept across truncations.
    stderr_tail: Vec<u8>,
    /// An error in reading the input stream, which the command only sees as end of file.
    input_error: Receiver<io::Error>,
    process: Process,
    command: String,
}

impl PipeCommand {
    /// Starts the command on `input`, and returns its output.
    pub fn start(command: &str, input: Stdin) -> io::Result<(Self, File)> {
        let (error_sender, input_error) = mpsc::channel();
        let input = match input {
            Stdin::File(file) => Stdio::from(file),
            Stdin::Stream(mut bytes) => {
                let (reader, mut writer) = io::pipe()?;
                thread::Builder::new().spawn(move || match io::copy(&mut bytes, &mut writer) {
                    // A command need not read all of its input.
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                        _ = error_sender.send(error)
                    }
                    _ => {}
                })?;
                reader.into()
            }
        };
        let stderr = tempfile::tempfile()?;
        let (output, writer) = io::pipe()?;
        // Without this, the command would keep writing at its old offset after a truncation.
        fcntl_setfl(&stderr, OFlags::APPEND)?;
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", command]).process_group(0);
        shell.stdin(input).stdout(Stdio::from(writer)).stderr(stderr.try_clone()?);
        let failed = |error| io::Error::other(format!("cannot run bash for the command: {error}"));
        let child = shell.spawn().map_err(failed)?;
        let stderr_tail = Vec::new();
        let process = Process::current();
        let command = command.into();
        Ok((
            Self { child, stderr, stderr_tail, input_error, process, command },
            OwnedFd::from(output).into(),
        ))
    }

    pub fn trim_stderr(&mut self) -> io::Result<()> {
        if self.stderr.metadata()?.len() > STDERR_BYTES {
            self.save_stderr_tail()?;
            self.stderr.set_len(0)?;
        }
        Ok(())
    }

    fn save_stderr_tail(&mut self) -> io::Result<()> {
        let len = self.stderr.metadata()?.len();
        let mut end = vec![0; len.min(QUOTED_BYTES) as usize];
        self.stderr.read_exact_at(&mut end, len.saturating_sub(QUOTED_BYTES))?;
        self.stderr_tail.extend(end);
        self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(QUOTED_BYTES as usize));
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
        if let Ok(error) = self.input_error.try_recv() {
            return Err(error);
        }
        if status.success() {
            return Ok(());
        }
        self.save_stderr_tail()?;
        // On a syntax error bash quotes the line, which may contain a password.
        let hide = |stderr_tail: String, line| stderr_tail.replace(&format!("`{line}'"), "...");
        let stderr_tail = self
            .command
            .lines()
            .fold(String::from_utf8_lossy(&self.stderr_tail).into_owned(), hide);
        let message =
            format!("the pipe command failed ({status}); its stderr: {:?}", stderr_tail.trim());
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }
}

impl Drop for PipeCommand {
    fn drop(&mut self) {
        if self.process.is_current() && matches!(self.child.try_wait(), Ok(None)) {
            // The shell leads a group of its own, so this ends its whole pipeline.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
