//! What is wrong with a job, from what its endpoints say: live for `weftline why`, and as they last did for a trace.

mod findings;
mod job;
mod names;
#[cfg(test)]
mod tests;

pub use self::findings::{Kind, sentences};
pub use self::job::{Job, Observed, jobs};
pub use self::names::{capitalized, runs};
