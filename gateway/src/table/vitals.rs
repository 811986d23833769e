//! What requests show of a replica's health. `checks` draws the conclusions.

use std::fmt::{self, Display, Formatter};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Vitals {
    /// Counts the inference requests that it was sent, and the pieces of replies to them.
    asked: AtomicU64,
    progress: AtomicU64,
    /// The requests in flight whose every token the gateway sees.
    pub(super) streams: AtomicU32,
    answered: AtomicU32,
    /// The errors since its last good answer, and how many of those requests another replica answered.
    errors: AtomicU32,
    strikes: AtomicU32,
    verdict: Mutex<Verdict>,
    is_sick: AtomicBool,
    /// Notified when the replica should be checked at once.
    pub alarm: Notify,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    #[default]
    Well,
    Failing(String),
    Stalled,
}

impl Display for Verdict {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Well => out.write_str("well again"),
            Self::Failing(problem) => write!(out, "left out: {problem}"),
            Self::Stalled => out.write_str("left out: it makes no progress"),
        }
    }
}

impl Vitals {
    pub fn note_asked(&self) {
        self.asked.fetch_add(1, Relaxed);
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    pub fn note_answer(&self) {
        // Reading first keeps threads from contending for these on every request.
        if self.answered() < u16::MAX.into() {
            self.answered.fetch_add(1, Relaxed);
        }
        if self.errors() > 0 {
            self.errors.store(0, Relaxed);
            self.strikes.store(0, Relaxed);
        }
    }

    pub fn note_error(&self) {
        self.errors.fetch_add(1, Relaxed);
        self.alarm.notify_one();
    }

    pub fn note_strike(&self) {
        self.strikes.fetch_add((self.errors() > 0).into(), Relaxed);
    }

    pub fn asked_and_progress(&self) -> (u64, u64) {
        (self.asked.load(Relaxed), self.progress.load(Relaxed))
    }

    pub fn streams(&self) -> u32 {
        self.streams.load(Relaxed)
    }

    pub fn answered(&self) -> u32 {
        self.answered.load(Relaxed)
    }

    pub fn errors(&self) -> u32 {
        self.errors.load(Relaxed)
    }

    pub fn strikes(&self) -> u32 {
        self.strikes.load(Relaxed)
    }

    pub fn is_sick(&self) -> bool {
        self.is_sick.load(Relaxed)
    }

    pub fn verdict(&self) -> MutexGuard<'_, Verdict> {
        self.verdict.lock().expect("a panic ends the process")
    }

    /// Returns whether the verdict is new.
    pub fn judge(&self, verdict: Verdict) -> bool {
        self.is_sick.store(verdict != Verdict::Well, Relaxed);
        std::mem::replace(&mut *self.verdict(), verdict.clone()) != verdict
    }
}
