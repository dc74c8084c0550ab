//! The collective calls that the core makes. The package has a list of its own.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64;

/// One kind of collective call. Its name tags its messages, so that ranks which are out of step
/// find out. Its description is only for errors.
#[derive(Clone, Copy)]
pub struct Op<'a> {
    name: &'a str,
    description: &'a str,
    is_end: bool,
}

impl<'a> Op<'a> {
    pub const fn new(name: &'a str, description: &'a str) -> Self {
        Self { name, description, is_end: false }
    }

    /// The round in which the ranks tell each other whether this call has succeeded.
    pub(super) fn end(self) -> Self {
        Self { is_end: true, ..self }
    }

    pub(super) fn tag(self) -> u32 {
        xxh3_64(self.name.as_bytes()) as u32 ^ u32::from(self.is_end)
    }
}

impl fmt::Display for Op<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.is_end { "the end of " } else { "" }, self.description)
    }
}

macro_rules! ops {
    ($($name:ident = $description:literal,)*) => {
        impl Op<'static> {
            $(pub const $name: Self = Self::new(stringify!($name), $description);)*
        }
    };
}

ops! {
    // Loads.
    LOAD = "a load",
    LOAD_CHUNKS = "the order of a load's chunks",
    LOAD_TOTALS = "the totals of a load",
    LOAD_DIGEST = "a digest",
    LOAD_ORIGINS = "the records' lines",
    COUNT_RECORDS = "a count of records",
    SEND_RECORDS = "an exchange of records",
    ROUTE_KEYS = "the agreement on keys",
    COUNT_KEYS = "a count of keys",
    SAMPLE_LABELS = "a count of labels",
    SURVEY_KEYS = "a sample of a pass's keys",
    SURVEY_COUNTS = "the counts of a pass's sample",

    // Passes.
    BEGIN_PASS = "begin_pass",
    SLOTS_SHUFFLE = "slots_shuffle",
    GLOBAL_SHUFFLE = "global_shuffle",
    SWEEP = "a sweep",
    PLAN_SWEEP = "the plan of a sweep",
    PULL = "a pull",
    PUSH = "a push",
    BASE_RATE = "the base rate",
    DENSE_GRADIENTS = "the dense gradients",
    STATISTICS = "the running statistics",

    // Saving.
    SAVE = "a save",
    SAVE_BASE = "save_base",
    SAVE_DELTA = "save_delta",
    COMPARE_CLOCKS = "a comparison of clocks",
    KNOWN_SAVES = "the saves that are known",
    CHOOSE_PARENT = "the checkpoint to build on",
    BEGIN_COMMIT = "a commit",
    GATHER_FILES = "the files of a commit",
    COMMIT_CHECKPOINT = "the commit of a checkpoint",
    COMMIT_EXPORT = "the commit of an export",
    RESTORE = "the load of a model",
    CHOOSE_COMMIT = "the choice of a commit",
    SEND_ROWS = "a load of rows",
}
