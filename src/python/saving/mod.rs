//! Folders and commits, and the calls that save and load a table.

pub mod background;
pub mod calls;
pub mod history;
pub mod remote;
pub mod serving;
pub mod storage;
pub mod transfer;
