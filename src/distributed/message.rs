//! Messages of any size, and how an error on one rank becomes an error on all.
//!
//! A round begins with a header of fixed size. So a rank that has failed can leave its work at any
//! point, and its error answers whichever round the others are in.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::Failure;
use super::{Op, Ranks};
use crate::error::{Error, Result};
use crate::runtime::buffer::Shared;

const HEADER_WORDS: usize = 4;

const HAS_FAILED: u32 = 1;
const IS_DONE: u32 = 2;
/// It sends something, to whatever rank.
const HAS_BODY: u32 = 4;

/// What each rank has sent to this one.
pub struct Messages {
    words: Shared<u32>,
    headers: Vec<Header>,
}

struct Header {
    tag: u32,
    flags: u32,
    bytes: usize,
}

fn padded_words(bytes: usize) -> usize {
    2 * bytes.div_ceil(8)
}

fn garbled(cause: impl std::fmt::Display) -> Error {
    Error::Rank(format!("a message between ranks is garbled, as if their versions differ: {cause}"))
}

/// The values in a message, or in a part of one that begins at a multiple of their size.
pub fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() { Ok(&[]) } else { bytemuck::try_cast_slice(bytes).map_err(garbled) }
}

impl Messages {
    /// By rank.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.headers.iter().scan(&*self.words, |rest, header| {
            let words = rest.split_off(..padded_words(header.bytes))?;
            Some(&bytemuck::cast_slice(words)[..header.bytes])
        })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
    }

    fn check(&self, op: Op<'_>) -> Result<()> {
        let failed = self
            .headers
            .iter()
            .zip(self.iter())
            .filter(|(header, _)| header.flags & HAS_FAILED != 0);
        let failures = failed.map(|(_, bytes)| serde_json::from_slice(bytes).map_err(garbled));
        let failures = failures.collect::<Result<Vec<Failure>>>()?;
        if let Some(failure) = failures.into_iter().min_by_key(Failure::is_cancel) {
            return Err(failure.into());
        }
        match self.headers.iter().position(|header| header.tag != op.tag()) {
            Some(rank) => Err(Error::Rank(format!(
                "the ranks are out of step: this one is in {op}, and rank {rank} is not; every \
                 rank must make the same calls"
            ))),
            None => Ok(()),
        }
    }
}

impl Ranks {
    /// Runs `work`, which may exchange messages. If it fails on any rank, it fails on all.
    pub fn all_or_error<T>(&self, op: Op<'_>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = work();
        if self.is_alone() {
            return outcome;
        }
        let verdict = self.end_call(op, outcome.as_ref().err()).and_then(|all| all.check(op.end()));
        outcome.and_then(|value| verdict.map(|()| value))
    }

    /// In place of [`Self::all_or_error`], for work that has failed here. It fails only if the wait
    /// for the others does, as it does on Ctrl-C.
    pub fn report_failure(&self, op: Op<'_>, failure: &Error) -> Result<()> {
        self.end_call(op, Some(failure)).map(drop)
    }

    /// Answers whichever rounds the others are in, until all of them have ended the call too.
    fn end_call(&self, op: Op<'_>, failure: Option<&Error>) -> Result<Messages> {
        let flags = IS_DONE | if failure.is_some() { HAS_FAILED } else { 0 };
        let report = failure.map(|error| serde_json::to_vec(&Failure::new(error, self.rank)));
        let report = report.and_then(Result::ok).unwrap_or_default();
        loop {
            let messages = self.round(op.end(), flags, &vec![&report; self.count])?;
            if messages.headers.iter().all(|other| other.flags & IS_DONE != 0) {
                return Ok(messages);
            }
        }
    }

    /// Sends each rank its part. This and the calls below belong inside [`Self::all_or_error`].
    pub fn all_to_all_bytes(&self, op: Op<'_>, parts: &[impl AsRef<[u8]>]) -> Result<Messages> {
        let messages = self.round(op, 0, parts)?;
        messages.check(op).map(|()| messages)
    }

    /// Every rank's value.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        op: Op<'_>,
        own: T,
    ) -> Result<Vec<T>> {
        if self.is_alone() {
            return Ok(vec![own]);
        }
        let text = serde_json::to_vec(&own).map_err(garbled)?;
        self.all_to_all_bytes(op, &vec![&text; self.count])?.parse()
    }

    /// What `make` gives on rank 0, which alone calls it.
    pub fn run_on_root<T: Serialize + DeserializeOwned>(
        &self,
        op: Op<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let made: Vec<T> = self.is_root().then(make).into_iter().collect::<Result<_>>()?;
        self.all_gather(op, made)?.swap_remove(0).pop().ok_or_else(|| garbled("it is empty"))
    }

    fn round(&self, op: Op<'_>, flags: u32, parts: &[impl AsRef<[u8]>]) -> Result<Messages> {
        let sizes: Vec<_> = parts.iter().map(|part| part.as_ref().len()).collect();
        let flags = flags | if sizes.iter().any(|&bytes| bytes > 0) { HAS_BODY } else { 0 };
        let header =
            |&bytes: &usize| [op.tag(), flags, bytes as u32, ((bytes as u64) >> 32) as u32];
        let header_counts = vec![HEADER_WORDS; self.count];
        let words = self.send_and_receive(
            op,
            sizes.iter().flat_map(header).collect(),
            &header_counts,
            &header_counts,
        )?;
        let headers = words.as_chunks().0.iter().map(|&[tag, flags, low, high]| Header {
            tag,
            flags,
            bytes: (u64::from(high) << 32 | u64::from(low)) as usize,
        });
        let headers: Vec<_> = headers.collect();
        if headers.iter().all(|header| header.flags & HAS_BODY == 0) {
            return Ok(Messages { words, headers });
        }
        let send_counts: Vec<_> = sizes.into_iter().map(padded_words).collect();
        let recv_counts: Vec<_> = headers.iter().map(|header| padded_words(header.bytes)).collect();
        let mut words = vec![0; send_counts.iter().sum()];
        let mut start = 0;
        for (part, len) in parts.iter().map(AsRef::as_ref).zip(&send_counts) {
            bytemuck::cast_slice_mut(&mut words[start..])[..part.len()].copy_from_slice(part);
            start += len;
        }
        Ok(Messages {
            words: self.send_and_receive(op, words, &send_counts, &recv_counts)?,
            headers,
        })
    }
}
