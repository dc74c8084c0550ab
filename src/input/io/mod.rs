//! Turns a file, pipe or remote stream into blocks of complete UTF-8 lines, whatever its format.
//!
//! [`file`](mod@file) opens it and stacks the layers that it needs: `command`, then [`compression`], then
//! `decoding`. [`lines`] cuts the result at line boundaries.

mod command;
pub mod compression;
mod decoding;
pub mod file;
pub mod lines;
